// What kernels ask about their element types. NVRTC has no <type_traits>.
#pragma once

namespace ng {

// Stands for the element type of an absent tensor in a kernel's template arguments.
struct none {};

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;
template <class T>
inline constexpr bool kPresent = !kSame<T, none>;

template <class T>
struct Arithmetic {
  using Type = float;
};
template <>
struct Arithmetic<double> {
  using Type = double;
};
// The type that arithmetic on T is done in.
template <class T>
using Real = Arithmetic<T>::Type;

}  // namespace ng
