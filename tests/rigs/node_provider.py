"""The autoscaler's source of nodes in the tests."""

import time

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
from ray.autoscaler.tags import STATUS_UP_TO_DATE, TAG_RAY_NODE_STATUS


class SlowLocalProvider(FakeMultiNodeProvider):
    """Ray's provider of local nodes, which here take longer to come than `start_timeout`."""

    def create_node_with_resources_and_labels(self, node_config, tags, *rest, **options):
        time.sleep(12)
        # A cloud's node updater would set this. Without it, a dead node counts as still starting.
        tags = tags | {TAG_RAY_NODE_STATUS: STATUS_UP_TO_DATE}
        super().create_node_with_resources_and_labels(node_config, tags, *rest, **options)
