// An array that offers A(i, j), or A[le_subscript], and nothing else,
// so that no use of it as a pointer compiles.
// Map is a struct that maps.py writes for each array. For packed records, a field's tag comes before the indices.
template <class T, class Map> class le_array;
template <int N> struct le_field {};
template <class I, int Rank> struct le_indices { I at[Rank]; };
// Indices for the array with this map alone. A macro may hand them to another, and that must not compile.
template <class Map, class I, int Rank> struct le_subscript { le_indices<I, Rank> index; };

// The indices of element k in C order, from any guesses at all but the last. What passes an axis is carried into
// the one before it. Good guesses leave so little to divide that the compiler moves it out of loops, or drops it.
template <class I, int Rank>
__device__ __forceinline__ le_indices<I, Rank> le_carried(I k, le_indices<I, Rank> extents, le_indices<I, Rank> found) {
    I before = 0;
#pragma unroll
    for (int axis = 0; axis < Rank - 1; axis++) before = (before + found.at[axis]) * extents.at[axis + 1];
    found.at[Rank - 1] = k - before;
#pragma unroll
    for (int axis = Rank - 1; axis > 0; axis--) {
        const I sign = found.at[axis] >> (8 * sizeof(I) - 1), size = found.at[axis] ^ sign, extent = extents.at[axis];
        const I carry = sign ^ (sizeof(I) == 4 ? I(unsigned(size) / unsigned(extent)) : size / extent);  // rounds down
        found.at[axis] -= carry * extent, found.at[axis - 1] += carry;
    }
    return found;
}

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
    template <class I, int Rank> __device__ __forceinline__ const T& operator[](le_subscript<Map, I, Rank> own) const {
        return map.at(data, own.index);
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
    template <class I, int Rank> __device__ __forceinline__ T& operator[](le_subscript<Map, I, Rank> own) const {
        return this->map.at(const_cast<T*>(this->data), own.index);
    }
};

template <class T, class Map> __device__ __forceinline__ le_array<T, Map> le_array_of(T* data, Map map) {
    return le_array<T, Map>(data, map);
}

// The compiler cannot see through this, and marks.py finds it in the assembly.
#define LE_MARK(ADDRESS, COMMENT) asm volatile("mov.u64 %0, %1; // " COMMENT : "=l"(ADDRESS) : "l"(ADDRESS))
