import pickle

import gibbs_jax as gj
from gibbs_jax.errors import Message, spelled


def test_options_are_respelled_at_any_depth_and_values_never():
    inner = ValueError(Message("Name {!r} in {`keep`}, or pass {df=4}.", "{keep} keep"))
    error = MemoryError(Message.lines([Message("{:,} is over {num_samples}.", 1000), inner], " "))
    assert str(error) == "1,000 is over num_samples. Name '{keep} keep' in `keep`, or pass df=4."
    flags = {"keep": "--keep", "df": "--df"}
    expected = "1,000 is over num_samples. Name '{keep} keep' in --keep, or pass --df."
    assert spelled(error, flags) == expected


def test_errors_cross_between_processes():
    error = pickle.loads(pickle.dumps(gj.ModelError(Message("Set {df} to {}.", "{}"), (3,))))
    assert (str(error), error.element) == ("Set df to {}.", (3,))
