"""A Ray cluster of two nodes on this machine."""

import contextlib

from tests.devices.ray.namespace import is_sealed


@contextlib.contextmanager
def two_nodes(cpus):
    """Gives the cluster, which this process has joined. Each node has one of the resource `seat`."""
    if not is_sealed():
        raise RuntimeError("Ray may only be started through tests.devices.ray.namespace.run_sealed")
    import ray
    from ray.cluster_utils import Cluster

    # By default it takes Ray a quarter of a minute or more to give a node up.
    impatient = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    head = {"num_cpus": cpus, "resources": {"seat": 1}, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=head | {"_system_config": impatient})
    try:
        add_second(cluster, cpus)
        ray.init(address=cluster.address, logging_level="error", log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def add_second(cluster, cpus):
    cluster.add_node(num_cpus=cpus, resources={"seat": 1}, include_dashboard=False)
