"""`.ci/test` puts this on the path of every Python that the tests start."""

import gc

gc.set_threshold(100_000)  # at the usual 700, collecting takes a fifth of the time of importing the model libraries
