"""The numbers that stand in for ints, floats and other values in `sizes`, with their arithmetic and formulas."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from nuvec._core.base import polynomials
from nuvec._core.base.polynomials import UNBOUNDED, Bounds, Polynomial

if TYPE_CHECKING:
    from nuvec._core.base.sizes import Symbols

T = TypeVar("T")

_MAX_EXPANDED_POWER = 4


def estimate(number: T) -> T:
    """Its value with no guard, for a choice that only speed depends on."""
    return number.value if type(number) in SYMBOLIC else number  # type: ignore[attr-defined]


def settled(number: T) -> T:
    """The plain value of a size that the guards have fixed. An array that is made with it belongs to no trace."""
    x: Any = number
    return x.value if type(x) is Size and (x.low == x.high or not (x.symbols.is_open or x.symbols.of_plan)) else number


def plain(value: T) -> T:
    """The plain value of a symbolic one, or of lists and tuples of them."""
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))  # type: ignore[call-arg, call-overload]
    return value.fixed() if type(value) in SYMBOLIC else value  # type: ignore[attr-defined]


def deferred(function: Callable[..., T], *args: Any, bounds: Bounds = UNBOUNDED) -> T:
    """`function(*args)`, to be called again for other sizes. It must be pure."""
    if SYMBOLIC.isdisjoint(map(type, args)):
        return function(*args)
    args = tuple(map(settled, args))
    own = next((x.symbols for x in args if type(x) in SYMBOLIC and x.symbols.is_open), None)
    if own is None:
        return function(*map(plain, args))
    args = tuple(x if type(x) in SYMBOLIC and x.symbols is own else plain(x) for x in args)
    key = function, *((x.number,) if type(x) in SYMBOLIC else (type(x), x, repr(x)) for x in args)
    if (result := own.known.get(key)) is None:
        try:
            value: Any = function(*map(estimate, args))
        except Exception:
            plain(args)  # the caller may go on without it
            raise
        if type(value) is int:
            result = value if bounds[0] == bounds[1] else own.factor(value, bounds, function, args)
        else:
            result = (Real if type(value) is float else Symbolic)(own, value, function, args)
        own.known[key] = result
        if bounds is UNBOUNDED and own.of_trace:
            own.guard(result, isinstance, type(value))  # for other sizes it may raise, or be complex
    return result  # type: ignore[no-any-return]


class Symbolic:
    """`function(*args)`, of any type. `isinstance` takes it for that type."""

    __slots__ = ("args", "function", "number", "symbols", "value")

    def __init__(self, symbols: Symbols, value: Any, function: Any, args: Sequence[Any]) -> None:
        self.symbols, self.value, self.function, self.args = symbols, value, function, args
        self.number = len(symbols.numbers)
        symbols.numbers.append(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def fixed(self) -> Any:
        if self.symbols.is_open:
            self._fix()
        else:
            assert not self.symbols.of_plan, "a plan holds a size that was not filled in"
        return self.value

    def _fix(self) -> None:
        if self.value and self.value == self.value:
            self.symbols.guard(self, operator.eq, self.value)
        elif type(self.value) is bool:
            self.symbols.guard(self, operator.eq, False)
        else:  # equality cannot tell a zero's sign, or NaN
            plain(tuple(self.args))

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.fixed() == plain(other))

    def __hash__(self) -> int:
        return id(self) >> 4 if self.symbols.of_plan else hash(self.fixed())

    def __bool__(self) -> bool:
        return bool(self.fixed())

    def __repr__(self) -> str:
        is_shown = self.symbols.of_plan and not self.symbols.is_open
        return formula(self) if is_shown else repr(self.fixed())

    def __format__(self, spec: str) -> str:
        return format(self.fixed(), spec) if spec else repr(self)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self.value), (self.fixed(),)


def _operator(function: Callable[..., Any], *, swap: bool = False) -> Callable[..., Any]:
    def method(self: Any, *others: Any) -> Any:
        args = (*others, self) if swap else (self, *others)
        if all(type(x) in _REAL for x in others):
            result = deferred(function, *args)
            return result.fixed() if type(result) is Symbolic else result  # a truth value, or a complex number
        return function(*plain(args)) if isinstance(others[0], Number) else NotImplemented

    return method


class Real(Symbolic):
    """A float, and all that an int shares with one."""

    __slots__ = ()
    __hash__ = Symbolic.__hash__

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __int__(self) -> int:
        return int(math.trunc(self).__index__())

    def __float__(self) -> float:
        return float(self.fixed())

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.value, name):
            raise AttributeError(f"{type(self.value).__name__!r} object has no attribute {name!r}")
        return getattr(self.fixed(), name)

    # NumPy must see a Python number, which unlike an array takes its dtype from the other operands.
    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: dict[str, Any]) -> Any:
        return function(*plain(args), **{name: plain(value) for name, value in options.items()})

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.fixed(), dtype)


_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_BITWISE = {"lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
SIGNS = {getattr(operator, f"__{name}__"): sign for name, sign in (_ARITHMETIC | _BITWISE | _COMPARISONS).items()}
for _name in (*_ARITHMETIC, *_BITWISE):
    setattr(Real, f"__{_name}__", _operator(pow if _name == "pow" else getattr(operator, f"__{_name}__")))
    setattr(Real, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), swap=True))
for _name in (*_COMPARISONS, "neg", "pos", "abs", "invert"):
    setattr(Real, f"__{_name}__", _operator(getattr(operator, _name)))
for _function in (round, math.floor, math.ceil, math.trunc):
    setattr(Real, f"__{_function.__name__}__", _operator(_function))


def _on_integers(name: str) -> Callable[[Callable[[Any, Any], T]], Callable[[Any, Any], T]]:
    """The method is for an int or a size of the same open symbols. Arithmetic is remembered."""
    general, is_remembered = getattr(Real, name), name.strip("_") not in _COMPARISONS

    def decorate(method: Callable[[Any, Any], T]) -> Callable[[Any, Any], T]:
        def checked(self: Size, other: Any) -> Any:
            symbols, cls = self.symbols, type(other := int(other) if type(other) is bool else settled(other))
            if not (
                symbols.is_open and self.low < self.high and (cls is int or (cls is Size and other.symbols is symbols))
            ):
                return general(self, other)
            if not is_remembered:
                return method(self, other)
            key = (name, self.number, other) if cls is int else (name, self.number, other.number, 0)
            if (result := symbols.known.get(key)) is None:
                result = symbols.known[key] = method(self, other)
            return result

        return checked

    return decorate


def terms_of(x: Any) -> Polynomial:
    return x.terms if type(x) is Size else {(): x} if x else {}


class Size(Real):
    """An int, as a polynomial of symbols and of other functions of them. `low` and `high` narrow with the guards."""

    __slots__ = ("_normal", "high", "low", "terms")
    __hash__ = Symbolic.__hash__
    terms: Polynomial
    low: float
    high: float

    def _normal_form(self) -> tuple[Size, int, int]:
        """As `base * scale + offset`. Guards are on the base, so that those of like sizes merge."""
        if not hasattr(self, "_normal"):
            terms, offset = dict(self.terms), self.terms.get((), 0)
            terms.pop((), None)
            scale = math.gcd(*terms.values()) * (1 if terms[polynomials.leading(terms)] > 0 else -1)
            base = self.symbols.polynomial({m: c // scale for m, c in terms.items()}, (self.value - offset) // scale)
            self._normal: tuple[Size, int, int] = base, scale, offset
        return self._normal

    def _is_above(self, bound: int) -> bool:
        base, scale, offset = self._normal_form()
        least = (bound - offset) // scale + 1 if scale > 0 else -((offset - bound) // scale)
        if base.value >= least > base.low:
            base.low = least
            self.symbols.guard(base, operator.ge, least)
        elif base.value < least <= base.high:
            base.high = least - 1
            self.symbols.guard(base, operator.le, least - 1)
        return bool(self.value > bound)

    def _equals(self, number: int) -> bool:
        base, scale, offset = self._normal_form()
        own, rest = divmod(number - offset, scale)
        if not rest and base.low <= own <= base.high and base.low < base.high:
            if own == base.value:
                base.low = base.high = own
                self.symbols.guard(base, operator.eq, own)
            elif not self.symbols.of_plan:
                self.symbols.guard(base, operator.ne, own)
        return bool(self.value == number)

    def _fix(self) -> None:
        self._equals(self.value)

    def __index__(self) -> int:
        return self.fixed()  # type: ignore[no-any-return]

    __int__ = __index__

    def __trunc__(self) -> Self:
        return self

    __pos__ = __floor__ = __ceil__ = __trunc__

    def bit_length(self) -> int:
        return deferred(int.bit_length, self)

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    @_on_integers("__eq__")
    def __eq__(self, other: Any) -> bool:
        if type(other) is int:
            return self._equals(other)
        return other is self or bool(self - other == 0)

    @_on_integers("__ne__")
    def __ne__(self, other: Any) -> bool:
        return not self == other

    @_on_integers("__gt__")
    def __gt__(self, other: Any) -> bool:
        return self._is_above(other) if type(other) is int else bool(self - other > 0)

    @_on_integers("__ge__")
    def __ge__(self, other: Any) -> bool:
        return bool(self > other - 1)

    @_on_integers("__lt__")
    def __lt__(self, other: Any) -> bool:
        return not self > other - 1

    @_on_integers("__le__")
    def __le__(self, other: Any) -> bool:
        return not self > other

    @_on_integers("__add__")
    def __add__(self, other: Any) -> Any:
        return self.symbols.polynomial(polynomials.added(self.terms, terms_of(other)), self.value + estimate(other))

    @_on_integers("__sub__")
    def __sub__(self, other: Any) -> Any:
        return self.symbols.polynomial(polynomials.added(self.terms, terms_of(other), -1), self.value - estimate(other))

    @_on_integers("__mul__")
    def __mul__(self, other: Any) -> Any:
        return self.symbols.polynomial(
            polynomials.multiplied(self.terms, terms_of(other)), self.value * estimate(other)
        )

    @_on_integers("__radd__")
    def __radd__(self, other: Any) -> Any:
        return self + other

    @_on_integers("__rsub__")
    def __rsub__(self, other: Any) -> Any:
        return -self + other

    @_on_integers("__rmul__")
    def __rmul__(self, other: Any) -> Any:
        return self * other

    @_on_integers("__floordiv__")
    def __floordiv__(self, other: Any) -> Any:
        return self._divided(other) if type(other) is int else _quotient(self, other)

    @_on_integers("__rfloordiv__")
    def __rfloordiv__(self, other: Any) -> Any:
        return _quotient(other, self)

    @_on_integers("__mod__")
    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    @_on_integers("__rmod__")
    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __pow__(self, other: Any, *modulus: Any) -> Any:
        if type(other) is int and 0 <= other <= _MAX_EXPANDED_POWER and not modulus:
            return math.prod([self] * other)
        return _operator(pow)(self, other, *modulus)

    def _divided(self, divisor: int) -> Any:
        """Whole multiples come out, so that what is left has small positive coefficients."""
        if divisor < 0:
            return -self // -divisor
        value = self.value // divisor
        rest = {m: c for m, c in self.terms.items() if m and c % divisor}
        if rest and rest[polynomials.leading(rest)] < 0:
            return -((divisor - 1 - self) // divisor)
        whole = {m: c // divisor for m, c in self.terms.items() if m not in rest and c // divisor}
        if not rest:
            return self.symbols.polynomial(whole, value)
        common = math.gcd(divisor, *rest.values())
        rest = polynomials.added(
            {m: c // common for m, c in rest.items()}, terms_of(self.terms.get((), 0) % divisor // common)
        )
        numbers, divisor = self.symbols.numbers, divisor // common
        part = self.symbols.polynomial(rest, sum(c * math.prod(numbers[n].value for n in m) for m, c in rest.items()))
        bounds = (part.low // divisor, part.high // divisor) if part.high - part.low < math.inf else UNBOUNDED
        quotient = deferred(operator.floordiv, part, divisor, bounds=bounds)
        return self.symbols.polynomial(whole, value - estimate(quotient)) + quotient


def _quotient(a: Any, b: Size) -> Any:
    if not b:
        raise ZeroDivisionError("integer division or modulo by zero")
    if (exact := polynomials.exact_quotient(terms_of(a), b.terms)) is not None:
        return b.symbols.polynomial(exact, estimate(a) // b.value)
    low, high = (a.low, a.high) if type(a) is Size else (a, a)
    bounds = (0, high // b.low) if 0 <= low <= high < math.inf and b.low > 0 else UNBOUNDED
    return deferred(operator.floordiv, a, b, bounds=bounds)


SYMBOLIC: frozenset[type] = frozenset((Size, Real, Symbolic))
_REAL = int, float, bool, Size, Real


def formula(x: Any, name_of: Callable[[Any], str] | None = None) -> str:
    """As a Python expression. `name_of` spells its parts."""
    if type(x) not in SYMBOLIC:
        return repr(x)

    def part(y: Any) -> str:
        text = (name_of or formula)(y)
        return f"({text})" if {" ", "*", "-"} & {*text} else text

    if x.number < len(x.symbols.sizes):
        return str(x.symbols.names[x.number])
    if x.function in SIGNS:
        return f" {SIGNS[x.function]} ".join(map(part, x.args))
    if x.function is not None:
        return f"{x.function.__name__}({', '.join(map(name_of or formula, x.args))})"
    terms = (
        "*".join([str(factor)] * (factor != 1 or not monomial) + [part(x.symbols.numbers[n]) for n in monomial])
        for monomial, factor in sorted(x.terms.items(), key=lambda term: (term[1] < 0, -len(term[0])))
    )
    return " + ".join(terms).replace("+ -1*", "- ").replace("+ -", "- ")
