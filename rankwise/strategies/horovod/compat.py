"""The undocumented names that the Horovod strategy uses."""

from rankwise.diagnostics.borrowed import Borrowed

_NAMES = {"horovod.runner.http.http_server": "RendezvousHandler RendezvousHTTPServer"}
HOROVOD = Borrowed("horovod", ("0.28", "0.28"), _NAMES)
