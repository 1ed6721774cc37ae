// Whether a kernel's Nth parameter matches an argument. Kinds: 1 bool, 2 integer, 3 real, 0 unknown.
// A kind or a size of -1 matches any.
template <class T> struct le_type { enum { pointer = 0, kind = 0, size = sizeof(T) }; };
template <> struct le_type<void> { enum { pointer = 0, kind = 0, size = 0 }; };
template <class T> struct le_type<const T> : le_type<T> {};
template <class T> struct le_type<volatile T> : le_type<T> {};
template <class T> struct le_type<T*> { enum { pointer = 1, kind = le_type<T>::kind, size = le_type<T>::size }; };
template <class T> struct le_type<T**> { enum { pointer = 1, kind = 0, size = 8 }; };
#define LE_KIND(T, K) template <> struct le_type<T> { enum { pointer = 0, kind = K, size = sizeof(T) }; };
LE_KIND(bool, 1) LE_KIND(char, 2) LE_KIND(signed char, 2) LE_KIND(unsigned char, 2)
LE_KIND(short, 2) LE_KIND(unsigned short, 2) LE_KIND(int, 2) LE_KIND(unsigned, 2)
LE_KIND(long, 2) LE_KIND(unsigned long, 2) LE_KIND(long long, 2) LE_KIND(unsigned long long, 2)
LE_KIND(float, 3) LE_KIND(double, 3)

template <class F, int N, int Pointer, int Kind, int Size> struct le_takes;
template <class T, class... Rest, int N, int Pointer, int Kind, int Size>
struct le_takes<void(T, Rest...), N, Pointer, Kind, Size> : le_takes<void(Rest...), N - 1, Pointer, Kind, Size> {};
template <class T, class... Rest, int Pointer, int Kind, int Size>
struct le_takes<void(T, Rest...), 0, Pointer, Kind, Size> {
    typedef le_type<T> type;
    // A pointer to a struct or a vector type may view an array of anything.
    static const bool le_value = type::pointer == Pointer
        && (type::kind ? (Kind < 0 || type::kind == Kind) && (Size < 0 || type::size == Size)
                       : Pointer || Size < 0 || type::size == Size);
};
