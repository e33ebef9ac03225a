"""The Hugging Face Trainer, with a ClipLoader as its `train_dataset`."""

from typing import Any

from transformers import Trainer, TrainerCallback

from loaders.clip_loader import ClipLoader


class ClipTrainer(Trainer):
    """Iterates over the loader as it is, where a Trainer would wrap it in a DataLoader."""

    def get_train_dataloader(self) -> Any:
        loader: object = self.train_dataset
        if not isinstance(loader, ClipLoader):
            return super().get_train_dataloader()
        self.pop_callback(_FirstEpoch)
        self.add_callback(_FirstEpoch(loader))
        return loader


class _FirstEpoch(TrainerCallback):
    """Some releases of transformers 5 do not tell the loader which epoch they resume within."""

    def __init__(self, loader: ClipLoader) -> None:
        self._loader = loader

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loader.set_epoch(int(state.epoch or 0))
