"""A selected candidate with its plan, as JSON. Bundles hold this form, so its fields must not change."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from ckbuilder.families.base import Candidate, Launch, Plan, Settings
from ckbuilder.index.dynamic import concrete
from ckbuilder.kernel import Kernel, TensorMap
from ckbuilder.selection.choice import Choice


class StoredLaunch(BaseModel, defer_build=True):
    kernel: str
    """The key under which the kernel is stored beside the plan."""
    constants: str
    """The bytes in hexadecimal."""
    blocks: int
    maps: tuple[tuple[TensorMap, int, int], ...]


class StoredPlan(BaseModel, defer_build=True):
    family: str
    name: str
    settings: Settings
    kernel_names: tuple[str, ...]
    launches: list[StoredLaunch]
    workspace_bytes: int
    table: list[list[int]] | None

    @classmethod
    def of(cls, choice: Choice, key_of: Callable[[Kernel], str], **more: Any) -> Self:
        """`more` has the fields that a subclass adds."""
        candidate, plan = choice.candidate, choice.plan.resized(concrete(choice.plan.sizes))
        launches = [
            StoredLaunch(
                kernel=key_of(each.kernel), constants=bytes(each.constants).hex(), blocks=each.blocks, maps=each.maps
            )
            for each in plan.launches
        ]
        return cls(
            family=candidate.family,
            name=candidate.name,
            settings=candidate.settings,
            kernel_names=candidate._kernels,
            launches=launches,
            workspace_bytes=plan.workspace_bytes,
            table=None if plan.table is None else plan.table.tolist(),
            **more,
        )

    def candidate(self, kernels: Mapping[str, Kernel]) -> Candidate:
        launches = tuple(
            Launch(kernels[each.kernel], bytes.fromhex(each.constants), each.blocks, each.maps)
            for each in self.launches
        )
        plan = Plan(launches, self.workspace_bytes, None if self.table is None else np.array(self.table, np.int64))
        return Candidate(self.family, self.name, None, None, self.settings, self.kernel_names, lambda: plan)
