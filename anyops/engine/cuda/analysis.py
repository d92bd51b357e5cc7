"""Static facts about a function's registers, from which the printer chooses cheaper code."""

import operator
from collections.abc import Callable

from anyops.engine.ir.instructions import INTEGERS, Function, Register, walk_instructions

_MAX_INT32 = 2**31 - 1
_COPIES = ("broadcast", "cast")
_MAGNITUDE_RULES: dict[str, Callable[..., int]] = {
    **dict.fromkeys(_COPIES, int),
    "add": operator.add,
    "subtract": operator.add,
    "multiply": operator.mul,
    "divide": lambda dividend, _: dividend,
    "remainder": min,
    "minimum": max,
    "maximum": max,
    "for": lambda start, stop, step: max(start, stop) + step,
}
_LANE_RULES: dict[str, Callable[..., int]] = {
    **dict.fromkeys(_COPIES, int),
    "add": operator.add,
    "multiply": operator.mul,
    "less": operator.lt,
}


class RegisterFacts:
    def __init__(self, function: Function, team_index: Register) -> None:
        self._lane_count = function.lane_count
        self._magnitudes: dict[str, int] = {}
        self._lane_values: dict[str, list[int]] = {}
        self._team_dependent = {team_index.name}
        for opcode, results, operands, buffer, _ in walk_instructions(function.body):
            if buffer or any(map(self.differs_between_teams, operands)):
                self._team_dependent.update(x.name for x in results)
            if opcode == "lane_index":
                self._magnitudes[results[0].name] = self._lane_count
                self._lane_values[results[0].name] = list(range(self._lane_count))
            elif opcode in _MAGNITUDE_RULES or opcode in _LANE_RULES:
                self._propagate(opcode, results[0], *operands)

    def _propagate(self, opcode: str, result: Register, *operands: Register) -> None:
        magnitudes = list(map(self._get_magnitude, operands))
        if None in magnitudes:
            return
        if opcode in _MAGNITUDE_RULES and result.kind in ("int32", "int64"):
            self._magnitudes[result.name] = _MAGNITUDE_RULES[opcode](*magnitudes)
        values = [own for x in operands if (own := self.get_lane_values(x))]
        is_exact = result.kind == "bool" or self.fits_int32(result)
        if opcode in _LANE_RULES and is_exact and len(values) == len(operands):
            self._lane_values[result.name] = list(map(_LANE_RULES[opcode], *values))

    def _get_magnitude(self, x: Register) -> int | None:
        if x.literal is not None and x.kind in INTEGERS:
            return abs(int(x.literal))
        return self._magnitudes.get(x.name) if self.fits_int32(x) else None

    def fits_int32(self, x: Register) -> bool:
        """Return whether an integer result is computed without overflow in 32 bits."""
        return self._magnitudes.get(x.name, _MAX_INT32) < _MAX_INT32

    def get_lane_values(self, x: Register) -> list[int] | None:
        """Return the value of an integer or a bool in each lane, if that is static."""
        if x.literal is not None:
            return [int(x.literal)] * self._lane_count
        return self._lane_values.get(x.name)

    def differs_between_teams(self, x: Register) -> bool:
        return x.name in self._team_dependent
