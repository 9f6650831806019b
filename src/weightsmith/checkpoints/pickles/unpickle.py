"""A pickle machine that imports nothing and calls nothing that the pickle names.

The standard library's can't be held to limits: a few bytes make it allocate gigabytes for its memo, and a
deeply nested tuple as a dict's key crashes the interpreter.
"""

import codecs
import itertools
import struct
from collections.abc import Callable
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.inert import AttributedDict, Global, Inert
from weightsmith.checkpoints.limits import Malformed, PastLimit
from weightsmith.checkpoints.pickles.numpy_objects import ARRAY_MAKERS, array_from_buffer, array_from_state

_UINT32 = struct.Struct("<I").unpack_from
_INT32 = struct.Struct("<i").unpack_from
_DOUBLE = struct.Struct(">d").unpack_from
_STEPS_BETWEEN_CHECKS = 50_000
_PYTHON2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False, 0x29: ()}


def _text(raw: bytes) -> str:
    # Escapes keep broken names apart, but would make a long text four times longer.
    return raw.decode("utf-8", "backslashreplace" if len(raw) <= limits.NAME_LENGTH else "replace")


def _python2_string(raw: bytes) -> str | bytes:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw


def _long(raw: bytes) -> int:
    # Python refuses to print a longer one.
    if len(raw) > 1024:
        raise PastLimit(1024, "bytes for an integer")
    return int.from_bytes(raw, "little", signed=True)


# Opcodes followed by a length of so many bytes, then by data of that length.
_COUNTED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    0x8D: (8, _text),
    0x55: (1, _python2_string),
    0x54: (4, _python2_string),
    0x43: (1, bytes),
    0x42: (4, bytes),
    0x8E: (8, bytes),
    0x96: (8, bytes),
    0x8A: (1, _long),
    0x8B: (4, _long),
}
# Opcodes followed by a value on a line.
_LINES: dict[int, Callable[[bytes], Any]] = {
    0x49: lambda line: line == b"01" if line in (b"00", b"01") else int(line),
    0x4C: lambda line: int(line.removesuffix(b"L")),
    0x46: float,
    0x53: lambda line: _python2_string(codecs.decode(line[1:-1], "unicode_escape").encode("latin-1")),
    0x56: lambda line: _text(line.decode("raw_unicode_escape").encode("utf-8", "surrogatepass")),
}


class EndsEarly(Malformed):
    def __init__(self, needed: int = 0) -> None:
        super().__init__("its pickle ends early, as in a truncated file")
        # The least length that it must have, where that is known.
        self.needed = needed


class Unpickler:
    """Turns Python's and NumPy's own types into data, and every other object into an `Inert`."""

    def __init__(self) -> None:
        self.classes: dict[str, Global] = {}
        # What stands in for a function or class of that name.
        self.makers: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": self._dict,
            "collections.Counter": self._dict,
            "collections.defaultdict": lambda *_: AttributedDict(),
            "builtins.dict": self._dict,
            "builtins.set": _set,
            "builtins.frozenset": _set,
            "builtins.bytes": self._bytes,
            "builtins.bytearray": self._bytes,
            "_codecs.encode": self._bytes,
            "copyreg._reconstructor": self._reconstructed,
            "numpy.core.numeric._frombuffer": array_from_buffer,
            "numpy._core.numeric._frombuffer": array_from_buffer,
        }
        self._containers = 0
        # Strings and numbers that take memory of their own, as small integers don't.
        self._scalars = 0
        self._copy_allowance = 0

    def persistent(self, identifier: Any) -> Any:
        """What a reference to something outside the pickle stands for."""
        raise Malformed("its pickle refers to data that is not in the file")

    def shortcut(self, data: bytes, at: int, memo: dict[int, Any]) -> tuple[Any, int] | None:
        """The value and the end of a known run of instructions, which begins here with a remembered name.

        It need not remember what is inside the value. If the pickle asks for that, it is read step by step.
        """
        return None

    def load(self, data: bytes, start: int = 0) -> tuple[Any, int]:
        """The value pickled at `start`, and where its pickle ends."""
        try:
            try:
                return self._run(data, start, shortcuts=True)
            except KeyError:
                return self._run(data, start, shortcuts=False)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, struct.error):
            raise Malformed("its pickle is corrupt") from None

    def _run(self, data: bytes, at: int, shortcuts: bool) -> tuple[Any, int]:
        """One flat loop, with the commonest opcodes first."""
        self._copy_allowance = 2 * len(data)
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[int, Any] = {}
        push, pop = stack.append, stack.pop

        def marked() -> list[Any]:
            mark = marks.pop()
            items = stack[mark:]
            del stack[mark:]
            return items

        try:
            for _ in range(0, limits.PICKLE_STEPS, _STEPS_BETWEEN_CHECKS):
                for _ in range(_STEPS_BETWEEN_CHECKS):
                    code = data[at]
                    at += 1
                    if code == 0x72:  # LONG_BINPUT
                        memo[_UINT32(data, at)[0]] = stack[-1]
                        at += 4
                    elif code == 0x68 or code == 0x6A:  # BINGET, LONG_BINGET
                        value = memo[data[at] if code == 0x68 else _UINT32(data, at)[0]]
                        known = shortcuts and type(value) is Global and self.shortcut(data, at - 1, memo)
                        value, at = known or (value, at + (1 if code == 0x68 else 4))
                        push(value)
                    elif code == 0x4B:  # BININT1
                        push(data[at])
                        at += 1
                    elif code == 0x28:  # MARK
                        marks.append(len(stack))
                    elif code == 0x74:  # TUPLE
                        self._containers += 1
                        push(tuple(marked()))
                    elif code == 0x58:  # BINUNICODE
                        self._scalars += 1
                        begin = at + 4
                        at = begin + _UINT32(data, at)[0]
                        push(_text(data[begin:at]))
                    elif code == 0x52 or code == 0x81:  # REDUCE, NEWOBJ
                        arguments = pop()
                        stack[-1] = self._call(stack[-1], arguments)
                    elif 0x85 <= code <= 0x87:  # TUPLE1 to TUPLE3
                        self._containers += 1
                        stack[0x84 - code :] = [tuple(stack[0x84 - code :])]
                    elif code in _CONSTANTS:
                        push(_CONSTANTS[code])
                    elif code == 0x51:  # BINPERSID
                        stack[-1] = self.persistent(stack[-1])
                    elif code == 0x4D:  # BININT2
                        self._scalars += 1
                        push(data[at] | data[at + 1] << 8)
                        at += 2
                    elif code == 0x4A:  # BININT
                        self._scalars += 1
                        push(_INT32(data, at)[0])
                        at += 4
                    elif code == 0x71:  # BINPUT
                        memo[data[at]] = stack[-1]
                        at += 1
                    elif code == 0x94:  # MEMOIZE
                        memo[len(memo)] = stack[-1]
                    elif code == 0x8C:  # SHORT_BINUNICODE
                        self._scalars += 1
                        begin = at + 1
                        at = begin + data[at]
                        push(_text(data[begin:at]))
                    elif code == 0x47:  # BINFLOAT
                        self._scalars += 1
                        push(_DOUBLE(data, at)[0])
                        at += 8
                    elif code == 0x7D or code == 0x5D:  # EMPTY_DICT, EMPTY_LIST
                        self._containers += 1
                        push({} if code == 0x7D else [])
                    elif code == 0x2E:  # STOP
                        self._check_limits(stack, marks, memo)
                        return pop(), at
                    else:
                        at = self._rare_step(code, data, at, stack, memo, marked)
                self._check_limits(stack, marks, memo)
        except (IndexError, struct.error):
            if at + 8 > len(data):
                raise EndsEarly from None
            raise
        raise PastLimit(limits.PICKLE_STEPS, "pickle instructions")

    def _rare_step(
        self,
        code: int,
        data: bytes,
        at: int,
        stack: list[Any],
        memo: dict[int, Any],
        marked: Callable[[], list[Any]],
    ) -> int:
        def line() -> bytes:
            nonlocal at
            begin, at = at, data.find(b"\n", at) + 1
            if not at:
                raise EndsEarly
            return data[begin : at - 1]

        if code in _COUNTED:
            self._scalars += 1
            width, decode = _COUNTED[code]
            begin = at + width
            at = begin + int.from_bytes(data[at:begin], "little")
            if at > len(data):
                raise EndsEarly(at if begin <= len(data) else 0)
            stack.append(decode(data[begin:at]))
        elif code in b"su":  # SETITEM, SETITEMS
            items = marked() if code == 0x75 else [stack.pop(-2), stack.pop()]
            _set_items(stack[-1], items)
        elif code in b"ae\x90":  # APPEND, APPENDS, ADDITEMS
            items = [stack.pop()] if code == 0x61 else marked()
            _extend(stack[-1], items)
        elif code == 0x62:  # BUILD
            state = self._with_slots(stack.pop())
            stack[-1] = _build(stack[-1], state, memo)
        elif code == 0x63:  # GLOBAL
            stack.append(self._global(_text(line()), _text(line())))
        elif code == 0x93:  # STACK_GLOBAL
            stack.append(self._global(stack.pop(-2), stack.pop()))
        elif code == 0x80:  # PROTO
            at += 1
        elif code == 0x95:  # FRAME
            at += 8
        elif code in _LINES:
            self._scalars += 1
            stack.append(_LINES[code](line()))
        elif code == 0x70:  # PUT
            memo[int(line()) & 0xFFFFFFFF] = stack[-1]
        elif code == 0x67:  # GET
            stack.append(memo[int(line())])
        elif code == 0x30:  # POP
            stack.pop()
        elif code == 0x31:  # POP_MARK
            marked()
        elif code == 0x32:  # DUP
            stack.append(stack[-1])
        else:
            self._containers += 1
            stack.append(self._rare_container(code, stack, marked, line))
        return at

    def _rare_container(
        self, code: int, stack: list[Any], marked: Callable[[], list[Any]], line: Callable[[], bytes]
    ) -> Any:
        if code == 0x6C:  # LIST
            return marked()
        if code == 0x64:  # DICT
            return _set_items({}, marked())
        if code in b"\x8f\x91":  # EMPTY_SET, FROZENSET
            return _set([] if code == 0x8F else marked())
        if code == 0x92:  # NEWOBJ_EX
            kind, arguments, keywords = stack.pop(-3), stack.pop(-2), stack.pop()
            return self._call(kind, (arguments, keywords) if keywords else arguments)
        if code == 0x69:  # INST
            return self._call(self._global(_text(line()), _text(line())), tuple(marked()))
        if code == 0x6F:  # OBJ
            kind, *rest = marked()
            return self._call(kind, tuple(rest))
        raise Malformed(f"its pickle is corrupt (unknown instruction {code:#04x})")

    def _check_limits(self, stack: list[Any], marks: list[int], memo: dict[int, Any]) -> None:
        if len(memo) > limits.VALUES:
            raise PastLimit(limits.VALUES, "pickled values")
        if self._scalars > limits.VALUES:
            raise PastLimit(limits.VALUES, "pickled strings and numbers")
        if self._containers > limits.CONTAINERS:
            raise PastLimit(limits.CONTAINERS, "pickled objects")
        if len(stack) + len(marks) > limits.PICKLE_STACK:
            raise PastLimit(limits.PICKLE_STACK, "values on the pickle's stack")

    def _global(self, module: str, name: str) -> Global:
        if len(module) + len(name) > limits.NAME_LENGTH:
            raise PastLimit(limits.NAME_LENGTH, "characters in a name")
        self._containers += 1
        dotted = _PYTHON2_MODULES.get(module, module) + "." + name
        if not dotted.isprintable():
            # It is quoted on terminals and in a recipe's comments, where a line break would start a key.
            dotted = repr(dotted)[1:-1]
        return self.classes.setdefault(dotted, Global(dotted))

    def _call(self, function: Any, arguments: Any) -> Any:
        if type(arguments) is not tuple:
            raise TypeError
        self._containers += 1
        name = function.name if type(function) is Global else "object"
        maker = self.makers.get(name) if len(arguments) < 16 else None
        return maker(*arguments) if maker else Inert(name, arguments)

    def _copying(self, length: int) -> None:
        """A pickle can refer to one large value many times, and have it copied each time."""
        self._copy_allowance -= length
        if self._copy_allowance < 0:
            raise Malformed("its pickle expands to many times its size")

    def _with_slots(self, state: Any) -> Any:
        """A class with __slots__ pickles as a pair: its __dict__, and its slots."""
        match state:
            case (None | dict() as attributes, dict() as slots) if type(state) is tuple:
                self._copying(len(attributes or ()) + len(slots))
                return {**(attributes or {}), **slots}
        return state

    def _dict(self, pairs: Any = ()) -> AttributedDict:
        made = AttributedDict()
        if pairs:
            self._copying(len(pairs))
            for key, value in pairs.items() if isinstance(pairs, dict) else pairs:
                made[_key(key)] = value
        return made

    def _bytes(self, value: Any = b"", encoding: Any = None) -> bytes:
        if isinstance(value, bytes):
            return value
        self._copying(len(value))
        return value.encode("latin-1") if isinstance(value, str) else bytes(value)

    def _reconstructed(self, kind: Any, base: Any, value: Any) -> Any:
        """How protocols 0 and 1 make an object."""
        made = Inert(kind.name, () if value is None or isinstance(value, dict | list) else (value,))
        made.items = value if isinstance(value, dict) else None
        made.elements = value if isinstance(value, list) else None
        return made


def _set(elements: Any = None) -> Inert:
    """A set stays a list, so that nothing in it is hashed."""
    made = Inert("builtins.set")
    made.elements = elements if isinstance(elements, list) else []
    return made


def _key(key: Any) -> Any:
    """A dict's key, inside an inert object if hashing or searching it could be slow."""
    parts = [key]
    for part in parts:
        if type(part) is tuple:
            if len(parts) + len(part) > limits.NESTING:
                raise PastLimit(limits.NESTING, "values in a dict's key")
            parts.extend(part)
        elif type(part) is int and part.bit_length() > 64:
            # Integers of equal hash are easy to make, and would make filling the dict quadratic.
            return Inert("builtins.int", (key,))
        elif isinstance(part, dict | list) or (isinstance(part, str) and len(part) > limits.NAME_LENGTH):
            return Inert("object", (key,))
    return key


def _set_items(target: Any, items: list[Any]) -> Any:
    if isinstance(target, Inert):
        target.items = target = {} if target.items is None else target.items
    if not isinstance(target, dict):
        raise TypeError
    for key, value in zip(items[::2], items[1::2], strict=True):
        target[key if type(key) is str and len(key) <= limits.NAME_LENGTH else _key(key)] = value
    return target


def _extend(target: Any, items: list[Any]) -> None:
    if isinstance(target, Inert):
        target.elements = target = [] if target.elements is None else target.elements
    target.extend(items)


def _build(target: Any, state: Any, memo: dict[int, Any]) -> Any:
    if isinstance(target, Inert | AttributedDict):
        target.state = state
    if isinstance(target, Inert) and target.kind in ARRAY_MAKERS and (array := array_from_state(state)):
        # The pickle remembered the array before it described it, a few values ago.
        for index in list(itertools.islice(reversed(memo), 32)):
            if memo[index] is target:
                memo[index] = array
        return array
    return target
