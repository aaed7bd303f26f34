"""The private names that we use in Ray. It has no public way to ask what is free, draining or yet to be scaled up."""

from rankwise.diagnostics.borrowed import Borrowed

RAY = Borrowed(
    "ray",
    ("2.61", "2.61"),
    {
        "ray._private.state": "state",
        "ray._private.state:GlobalState": "available_resources_per_node get_cluster_config get_draining_nodes",
    },
)
RAY_TRAIN = Borrowed("ray", RAY.tested, {"ray.train:DataConfig": "_resolve_execution_options"})
