// An array that offers A(i, j) and nothing else, so that no use of it as a pointer compiles.
// Map is a struct that maps.py writes for each array. For packed records, a field's tag comes before the indices.
template <class T, class Map> class le_array;
template <int N> struct le_field {};

template <class T, class Map> class le_array<const T, Map> {
protected:
    const T* data;
    Map map;

public:
    __device__ __forceinline__ le_array(const T* data, Map map) : data(data), map(map) {}
    template <class... Index> __device__ __forceinline__ auto operator()(Index... index) const
        -> decltype(map.at(data, index...)) {
        return map.at(data, index...);
    }
    void operator&() const = delete;
};

// As a subclass, it can be passed where the elements are const, to a template too.
template <class T, class Map> class le_array : public le_array<const T, Map> {
public:
    __device__ __forceinline__ le_array(T* data, Map map) : le_array<const T, Map>(data, map) {}
    template <class... Index> __device__ __forceinline__ auto operator()(Index... index) const
        -> decltype(Map().at((T*)0, index...)) {
        return this->map.at(const_cast<T*>(this->data), index...);
    }
};

template <class T, class Map> __device__ __forceinline__ le_array<T, Map> le_array_of(T* data, Map map) {
    return le_array<T, Map>(data, map);
}

// The compiler cannot see through this, and ptx.py finds it in the assembly.
#define LE_MARK(ADDRESS, COMMENT) asm volatile("mov.u64 %0, %1; // " COMMENT : "=l"(ADDRESS) : "l"(ADDRESS))
