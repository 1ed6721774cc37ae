// An array that offers A(i, j) and nothing else, so that no use of it as a pointer compiles.
// Map is a struct that source.py writes for each array.
template <class T, class Map> class le_array;

template <class T, class Map> class le_array<const T, Map> {
    const T* data;
    Map map;

public:
    __device__ __forceinline__ le_array(const T* data, Map map) : data(data), map(map) {}
    template <class... Index> __device__ __forceinline__ const T& operator()(Index... index) const {
        return *Map::element(data + map(index...));
    }
    void operator&() const = delete;
};

// As a subclass, it can be passed where the elements are const, to a template too.
template <class T, class Map> class le_array : public le_array<const T, Map> {
public:
    __device__ __forceinline__ le_array(T* data, Map map) : le_array<const T, Map>(data, map) {}
    template <class... Index> __device__ __forceinline__ T& operator()(Index... index) const {
        return const_cast<T&>(le_array<const T, Map>::operator()(index...));
    }
};

template <class T, class Map> __device__ __forceinline__ le_array<T, Map> le_array_of(T* data, Map map) {
    return le_array<T, Map>(data, map);
}

// The two forms of Map::element. The compiler cannot see through the second, and uses.py finds it in the PTX.
#define LE_PLAIN template <class T> static __device__ __forceinline__ T* element(T* address) { return address; }
#define LE_MARKED(MARK, NAME, SIZE)                                                                  \
    template <class T> static __device__ __forceinline__ T* element(T* address) {                    \
        static_assert(sizeof(T) == SIZE, "its pointer is to another type than its elements have");   \
        asm volatile("mov.u64 %0, %1; // " #MARK " " #NAME " " #SIZE : "=l"(address) : "l"(address)); \
        return address;                                                                              \
    }
