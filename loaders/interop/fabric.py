"""For Lightning Fabric's `setup_dataloaders`, which takes nothing but a DataLoader."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

from torch.utils.data import DataLoader, Dataset, DistributedSampler

from loaders.batch import Batch
from loaders.clip_loader import ClipLoader
from loaders.sampling.ranks import Ranks


class FabricLoader(DataLoader[Batch]):
    """Passes a ClipLoader's batches on, and tells it Fabric's data-parallel ranks.

    Fabric's count of epochs is not passed on, since it starts from 0 after a resume.
    """

    def __init__(self, dataset: ClipLoader, sampler: Any = None, **_: Any) -> None:
        """On several ranks, Fabric calls this again with a sampler and a DataLoader's options."""
        super().__init__(cast(Dataset[Batch], dataset), sampler=sampler)
        self._loader = dataset
        if isinstance(sampler, DistributedSampler):
            dataset.told_ranks = Ranks(sampler.rank, sampler.num_replicas)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return iter(self._loader)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)
