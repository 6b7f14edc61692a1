import torch
from hypothesis import given
from hypothesis import strategies as st

from icon_core.methods.memory import Memory


@given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=30), min_size=1, max_size=4), st.integers(0, 70))
def test_memory_is_bounded_full_and_fair(tasks, capacity):
    memory, offered = Memory(capacity, 1), torch.zeros(6, dtype=torch.long)
    for labels in map(torch.tensor, tasks):
        offered = memory.labels.bincount(minlength=6) + labels.bincount(minlength=6)
        memory.add(labels[:, None].float(), labels)
    kept = memory.labels.bincount(minlength=6)
    assert len(memory) == min(capacity, sum(map(len, tasks)))
    assert memory.rows[:, 0].tolist() == memory.labels.tolist()
    assert ((kept == offered) | (kept >= kept.max() - 1)).all()
