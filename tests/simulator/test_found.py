"""What the simulator has found. Seeds drift as the product changes, so each is staged directly."""

import pytest

from ps.errors import UnavailableError
from ps.protocol.messages import Message, control
from ps.protocol.peer import Peer
from tests.simulator.cluster import Cluster
from tests.simulator.world import World


def test_a_late_request_for_moving_rows_gets_no_answer_that_looks_like_rows():
    world = World(0)

    def story():
        client = Cluster(world, "run", 1, "/state").connect("operator")
        client.scale(2)
        view = client._directory.view
        late = control("run", "export", version=1, to=1, cursor=[0, 0])
        source = Peer(world.network, view.members[0].endpoint, "the source")
        with pytest.raises(UnavailableError, match="the move is over"):
            source.attempt(Message(view.headers[0] + late.body), 1.0)

    world.run(story)
