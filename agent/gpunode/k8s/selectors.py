"""Matches labels against Kubernetes label selectors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Labels = Mapping[str, str]


@dataclass(frozen=True)
class Requirement:
    """One of a selector's `matchExpressions`, with an operator such as `In`, `Exists` or `Gt`."""

    key: str
    operator: str
    values: Sequence[str]

    def is_met_by(self, labels: Labels) -> bool:
        value = labels.get(self.key)
        if self.operator in ("Gt", "Lt"):
            if not all(
                re.fullmatch(r"-?[0-9]{1,18}", number or "") for number in (value, *self.values)
            ):
                return False
            sign = 1 if self.operator == "Gt" else -1
            return all(sign * int(value or 0) > sign * int(bound) for bound in self.values)
        is_found = value in self.values if self.operator in ("In", "NotIn") else value is not None
        return is_found == (self.operator in ("In", "Exists"))
