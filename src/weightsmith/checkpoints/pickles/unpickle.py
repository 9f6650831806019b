"""An unpickler that imports nothing and calls nothing that the pickle names.

The standard library's can't be held to limits: a few bytes make it allocate gigabytes for its memo, and a
deeply nested tuple as a dict's key crashes the interpreter.

Opcodes are written as numbers, with pickletools' names in comments, because looking up a named constant
would slow down every comparison in the main loop.
"""

import codecs
import itertools
import struct
from collections.abc import Callable
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.limits import Malformed, PastLimit
from weightsmith.checkpoints.pickles.numpy_objects import ARRAY_MAKERS, array_from_buffer, array_from_state
from weightsmith.checkpoints.tree import AttributedDict, Global, Inert

_UINT32 = struct.Struct("<I").unpack_from
_INT32 = struct.Struct("<i").unpack_from
_DOUBLE = struct.Struct(">d").unpack_from
_STEPS_BETWEEN_CHECKS = 50_000
_PYTHON2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
# NONE, NEWTRUE, NEWFALSE and EMPTY_TUPLE.
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False, 0x29: ()}
# No function that has a stand-in takes more arguments.
_MOST_ARGUMENTS = 15


def _text(raw: bytes) -> str:
    # Escapes keep broken names apart, but would make a long text four times longer.
    if len(raw) <= limits.NAME_LENGTH:
        return raw.decode("utf-8", "backslashreplace")
    return raw.decode("utf-8", "replace")


def _python2_string(raw: bytes) -> str | bytes:
    """Python 2's `str` was both text and bytes. It is taken for text if it is valid UTF-8."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw


def _long(raw: bytes) -> int:
    # Python refuses to print a longer one.
    if len(raw) > 1024:
        raise PastLimit(1024, "bytes for an integer")
    return int.from_bytes(raw, "little", signed=True)


def _int_line(line: bytes) -> int:
    # Protocols 0 and 1 spell False and True this way.
    if line in (b"00", b"01"):
        return line == b"01"
    return int(line)


def _long_line(line: bytes) -> int:
    return int(line.removesuffix(b"L"))


def _string_line(line: bytes) -> str | bytes:
    unquoted = line[1:-1]
    return _python2_string(codecs.decode(unquoted, "unicode_escape").encode("latin-1"))


def _unicode_line(line: bytes) -> str:
    return _text(line.decode("raw_unicode_escape").encode("utf-8", "surrogatepass"))


# Opcodes followed by a length of so many bytes, then by data of that length.
_COUNTED: dict[int, tuple[int, Callable[[bytes], Any]]] = {
    0x8D: (8, _text),  # BINUNICODE8
    0x55: (1, _python2_string),  # SHORT_BINSTRING
    0x54: (4, _python2_string),  # BINSTRING
    0x43: (1, bytes),  # SHORT_BINBYTES
    0x42: (4, bytes),  # BINBYTES
    0x8E: (8, bytes),  # BINBYTES8
    0x96: (8, bytes),  # BYTEARRAY8
    0x8A: (1, _long),  # LONG1
    0x8B: (4, _long),  # LONG4
}
# Opcodes followed by a value on a line.
_LINES: dict[int, Callable[[bytes], Any]] = {
    0x49: _int_line,  # INT
    0x4C: _long_line,  # LONG
    0x46: float,  # FLOAT
    0x53: _string_line,  # STRING
    0x56: _unicode_line,  # UNICODE
}


class EndsEarly(Malformed):
    """The data ends before the pickle does."""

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
            "copyreg._reconstructor": self._reconstruct,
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
        """Lets a subclass read a run of instructions in one step. `at` is where a memoized global is fetched.

        It returns the run's value and its end, or None to read on step by step. It need not memoize what
        is inside the value: if the pickle asks for that, the whole pickle is read again without shortcuts.
        """
        return None

    def load(self, data: bytes, start: int = 0) -> tuple[Any, int]:
        """The value pickled at `start`, and where its pickle ends."""
        try:
            try:
                return self._run(data, start, shortcuts=True)
            except KeyError:
                # The pickle may refer to something that a shortcut didn't memoize.
                return self._run(data, start, shortcuts=False)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, struct.error):
            raise Malformed("its pickle is corrupt") from None

    def _run(self, data: bytes, at: int, shortcuts: bool) -> tuple[Any, int]:
        """Execute the pickle. For speed this is one flat loop, with the commonest opcodes first."""
        self._copy_allowance = 2 * len(data)
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[int, Any] = {}
        push = stack.append
        pop = stack.pop

        def pop_marked() -> list[Any]:
            """Take off the stack all that was pushed since the last MARK."""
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
                        begin = at - 1
                        if code == 0x68:
                            value = memo[data[at]]
                            at += 1
                        else:
                            value = memo[_UINT32(data, at)[0]]
                            at += 4
                        if shortcuts and type(value) is Global:
                            matched = self.shortcut(data, begin, memo)
                            if matched:
                                value, at = matched
                        push(value)
                    elif code == 0x4B:  # BININT1
                        push(data[at])
                        at += 1
                    elif code == 0x28:  # MARK
                        marks.append(len(stack))
                    elif code == 0x74:  # TUPLE
                        self._containers += 1
                        push(tuple(pop_marked()))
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
                        first = 0x84 - code  # -1 to -3
                        stack[first:] = [tuple(stack[first:])]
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
                    elif code == 0x7D:  # EMPTY_DICT
                        self._containers += 1
                        push({})
                    elif code == 0x5D:  # EMPTY_LIST
                        self._containers += 1
                        push([])
                    elif code == 0x2E:  # STOP
                        self._check_limits(stack, marks, memo)
                        return pop(), at
                    else:
                        at = self._rare_step(code, data, at, stack, memo, pop_marked)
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
        pop_marked: Callable[[], list[Any]],
    ) -> int:
        """Execute one of the opcodes that `_run` leaves out, and return where the next one is."""

        def read_line() -> bytes:
            nonlocal at
            end = data.find(b"\n", at)
            if end < 0:
                raise EndsEarly
            line = data[at:end]
            at = end + 1
            return line

        if code in _COUNTED:
            self._scalars += 1
            width, decode = _COUNTED[code]
            begin = at + width
            at = begin + int.from_bytes(data[at:begin], "little")
            if begin > len(data):
                raise EndsEarly
            if at > len(data):
                raise EndsEarly(needed=at)
            stack.append(decode(data[begin:at]))
        elif code == 0x73:  # SETITEM
            items = [stack.pop(-2), stack.pop()]
            _set_items(stack[-1], items)
        elif code == 0x75:  # SETITEMS
            items = pop_marked()
            _set_items(stack[-1], items)
        elif code == 0x61:  # APPEND
            items = [stack.pop()]
            _extend(stack[-1], items)
        elif code == 0x65 or code == 0x90:  # APPENDS, ADDITEMS
            items = pop_marked()
            _extend(stack[-1], items)
        elif code == 0x62:  # BUILD
            state = self._with_slots(stack.pop())
            stack[-1] = _build(stack[-1], state, memo)
        elif code == 0x63:  # GLOBAL
            stack.append(self._global(_text(read_line()), _text(read_line())))
        elif code == 0x93:  # STACK_GLOBAL
            stack.append(self._global(stack.pop(-2), stack.pop()))
        elif code == 0x80:  # PROTO
            at += 1
        elif code == 0x95:  # FRAME
            at += 8
        elif code in _LINES:
            self._scalars += 1
            stack.append(_LINES[code](read_line()))
        elif code == 0x70:  # PUT
            memo[int(read_line()) & 0xFFFFFFFF] = stack[-1]
        elif code == 0x67:  # GET
            stack.append(memo[int(read_line())])
        elif code == 0x30:  # POP
            stack.pop()
        elif code == 0x31:  # POP_MARK
            pop_marked()
        elif code == 0x32:  # DUP
            stack.append(stack[-1])
        else:
            self._containers += 1
            stack.append(self._rare_container(code, stack, pop_marked, read_line))
        return at

    def _rare_container(
        self, code: int, stack: list[Any], pop_marked: Callable[[], list[Any]], read_line: Callable[[], bytes]
    ) -> Any:
        if code == 0x6C:  # LIST
            return pop_marked()
        if code == 0x64:  # DICT
            return _set_items({}, pop_marked())
        if code == 0x8F:  # EMPTY_SET
            return _set([])
        if code == 0x91:  # FROZENSET
            return _set(pop_marked())
        if code == 0x92:  # NEWOBJ_EX
            keywords = stack.pop()
            arguments = stack.pop()
            if keywords:
                arguments = (arguments, keywords)
            return self._call(stack.pop(), arguments)
        if code == 0x69:  # INST
            return self._call(self._global(_text(read_line()), _text(read_line())), tuple(pop_marked()))
        if code == 0x6F:  # OBJ
            kind, *rest = pop_marked()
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
        """What a call in the pickle gives: the result of the function's stand-in, or else an `Inert`."""
        if type(arguments) is not tuple:
            raise TypeError
        self._containers += 1
        name = function.name if type(function) is Global else "object"
        maker = self.makers.get(name)
        if maker is None or len(arguments) > _MOST_ARGUMENTS:
            return Inert(name, arguments)
        return maker(*arguments)

    def _count_copy(self, length: int) -> None:
        """Limit copying. A pickle can refer to one large value many times, and have it copied each time."""
        self._copy_allowance -= length
        if self._copy_allowance < 0:
            raise Malformed("its pickle expands to many times its size")

    def _with_slots(self, state: Any) -> Any:
        """Merge the pair that is the state of a class with __slots__: its __dict__, and its slots."""
        match state:
            case (None | dict() as attributes, dict() as slots) if type(state) is tuple:
                self._count_copy(len(attributes or ()) + len(slots))
                return {**(attributes or {}), **slots}
        return state

    def _dict(self, pairs: Any = ()) -> AttributedDict:
        result = AttributedDict()
        if not pairs:
            return result
        self._count_copy(len(pairs))
        if isinstance(pairs, dict):
            pairs = pairs.items()
        for key, value in pairs:
            result[_safe_key(key)] = value
        return result

    def _bytes(self, value: Any = b"", encoding: Any = None) -> bytes:
        if isinstance(value, bytes):
            return value
        self._count_copy(len(value))
        if isinstance(value, str):
            return value.encode("latin-1")
        return bytes(value)

    def _reconstruct(self, kind: Any, base: Any, value: Any) -> Inert:
        """Stands in for the function with which protocols 0 and 1 make an object."""
        inert = Inert(kind.name)
        if isinstance(value, dict):
            inert.items = value
        elif isinstance(value, list):
            inert.elements = value
        elif value is not None:
            inert.arguments = (value,)
        return inert


def _set(elements: Any = None) -> Inert:
    """Stands in for a set. The elements stay in a list, so that none is hashed."""
    if not isinstance(elements, list):
        elements = []
    inert = Inert("builtins.set")
    inert.elements = elements
    return inert


def _safe_key(key: Any) -> Any:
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
    """Add alternating keys and values to a dict, or to an inert subclass of dict."""
    if isinstance(target, Inert):
        if target.items is None:
            target.items = {}
        target = target.items
    if not isinstance(target, dict):
        raise TypeError
    for key, value in zip(items[::2], items[1::2], strict=True):
        if type(key) is not str or len(key) > limits.NAME_LENGTH:
            key = _safe_key(key)
        target[key] = value
    return target


def _extend(target: Any, items: list[Any]) -> None:
    if isinstance(target, Inert):
        if target.elements is None:
            target.elements = []
        target = target.elements
    target.extend(items)


def _build(target: Any, state: Any, memo: dict[int, Any]) -> Any:
    """Give an object its state. A NumPy array is complete only then, and replaces its inert stand-in."""
    if isinstance(target, Inert | AttributedDict):
        target.state = state
    if not isinstance(target, Inert) or target.kind not in ARRAY_MAKERS:
        return target
    array = array_from_state(state)
    if array is None:
        return target
    # The pickle memoized the stand-in before it described the array, a few values ago.
    for index in list(itertools.islice(reversed(memo), 32)):
        if memo[index] is target:
            memo[index] = array
    return array
