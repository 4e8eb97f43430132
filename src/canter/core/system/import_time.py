"""When this process began to import Canter. `canter/__init__.py` imports this module first."""

from datetime import UTC, datetime

IMPORTED_AT = datetime.now(UTC)
