"""What Lightning's Trainer builds in place of its own accelerator connector."""

from typing import Any

from rankwise.connector import connect
from rankwise.errors import ConfigurationError
from rankwise.lightning.bridge import bridge_for
from rankwise.lightning.internals.namespace import Namespace


class Connector:
    def __init__(
        self,
        namespace: Namespace,
        options: dict[str, Any],
        *,
        strategy: Any,
        accelerator: Any,
        devices: Any,
        num_nodes: int,
        precision: Any,
        plugins: Any,
        sync_batchnorm: bool,
        use_distributed_sampler: bool,
        benchmark: bool | None,
        deterministic: Any,
    ) -> None:
        if plugins:
            raise ConfigurationError(f"plugins={plugins!r} is not supported.")
        namespace.set_torch_flags(deterministic=deterministic, benchmark=benchmark)
        core = connect(
            strategy=strategy,
            accelerator=accelerator,
            devices=devices,
            num_nodes=None if num_nodes == 1 else num_nodes,  # Lightning's default cannot be told from a choice
            precision=precision,
            sync_batchnorm=sync_batchnorm,
            **options | ({} if use_distributed_sampler else {"use_distributed_sampler": False}),
        )
        self.strategy = bridge_for(core, namespace)
        self.use_distributed_sampler = False  # the bridge splits the loaders, so Lightning must not
        self.is_distributed = core.world_size > 1
        self.cluster_environment = self.strategy.cluster_environment
