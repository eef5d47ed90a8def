from tests.shmoo.results.varied import varied_frame
from tests.shmoo.tuning.fake import fake

__all__ = ["fake", "varied_frame"]
