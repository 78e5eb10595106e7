"""The autoscaler's source of nodes in the tests."""

import time

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class SlowLocalProvider(FakeMultiNodeProvider):
    """Ray's provider of local nodes, which here take longer to come than `start_timeout`."""

    def create_node_with_resources_and_labels(self, *arguments, **options):
        time.sleep(12)
        super().create_node_with_resources_and_labels(*arguments, **options)
