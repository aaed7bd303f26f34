import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.clusters.hostlist import MAX_HOSTS, expand_counts, expand_hosts
from rankwise.errors import ConfigurationError

# The answers are those of `scontrol show hostnames`, which test_slurm_jobs.py asks again.
FORMS = {
    "node1": "node1",
    "a[01-03,7],b[1-2]x[3-4]": "a01 a02 a03 a7 b1x3 b1x4 b2x3 b2x4",
    "c[8-11]": "c8 c9 c10 c11",
    "d[098-101]": "d098 d099 d100 d101",
    "gpu-b,gpu-a[2,1] login.example_1": "gpu-b gpu-a2 gpu-a1 login.example_1",
    "10.0.0.[4-5]": "10.0.0.4 10.0.0.5",
}

seeded = settings(derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(("text", "hosts"), [*FORMS.items(), ("n[1-2]-ib", "n1-ib n2-ib")])
def test_every_form_expands_in_order(text, hosts):
    assert expand_hosts("LIST", text) == hosts.split()


@st.composite
def host_lists(draw):
    """A compressed list, and the hosts that it was built from."""
    texts, hosts = [], []
    for _ in range(draw(st.integers(1, 3))):
        text = draw(st.text("abc", min_size=1, max_size=3))
        names = [text]
        for _ in range(draw(st.integers(0, 3))):
            spans = draw(
                st.lists(st.tuples(st.integers(0, 120), st.integers(0, 3), st.integers(1, 4)), min_size=1, max_size=3)
            )
            after = draw(st.text("x-._1", max_size=2))
            ranges = (f"{low:0{width}}" + (f"-{low + more:0{width}}" if more else "") for low, more, width in spans)
            numbers = [f"{low + step:0{width}}" for low, more, width in spans for step in range(more + 1)]
            text += f"[{','.join(ranges)}]{after}"
            names = [name + number + after for name in names for number in numbers]
        texts.append(text)
        hosts += names
    return ",".join(texts), hosts


@seeded
@given(host_lists())
def test_a_compressed_list_gives_back_its_hosts(case):
    text, hosts = case
    assert expand_hosts("LIST", text) == hosts


@seeded
@given(st.text("ab019[],- x²", max_size=14))
def test_any_text_gives_plain_names_or_an_error_that_shows_it(text):
    try:
        hosts = expand_hosts("LIST", text)
    except ConfigurationError as error:
        assert f"LIST={text!r}" in str(error)
    else:
        assert hosts
        assert not set("".join(hosts)) & set("[], ²")


@pytest.mark.parametrize(
    "text", ["", ",", "a[1-2", "a1-2]", "a[]", "a[3-1]", "a[1-]", "a[[1]]", "a[x]", "a;b", "a" * 300]
)
def test_a_malformed_list_is_refused(text):
    with pytest.raises(ConfigurationError, match=r"LIST=.* is not a usable host list"):
        expand_hosts("LIST", text)


def test_the_limit_is_exact():
    assert len(expand_hosts("LIST", f"n[1-{MAX_HOSTS}]")) == MAX_HOSTS
    with pytest.raises(ConfigurationError, match=f"names {MAX_HOSTS + 1} hosts.* {MAX_HOSTS}"):
        expand_hosts("LIST", f"m,n[1-{MAX_HOSTS}]")


@pytest.mark.parametrize(
    ("expand", "text"),
    [(expand_hosts, "n[1-999999999999]"), (expand_hosts, "a[1-999]b[1-999]c[1-9]"), (expand_counts, "2(x999999999)")],
)
def test_a_list_past_the_limit_is_refused_unexpanded(expand, text):
    tracemalloc.start()
    try:
        with pytest.raises(ConfigurationError, match=str(MAX_HOSTS)):
            expand("LIST", text)
        assert tracemalloc.get_traced_memory()[1] < 200_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("text", "counts"), [("4", [4]), ("2(x2)", [2, 2]), ("2,1", [2, 1]), ("3,2(x2),1", [3, 2, 2, 1])]
)
def test_task_counts(text, counts):
    assert expand_counts("TASKS", text) == counts
