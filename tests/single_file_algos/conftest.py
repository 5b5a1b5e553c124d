import sys

import pytest


@pytest.fixture(autouse=True)
def one_thread():
    """Tests run side by side, and threads that share cores are slow."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
