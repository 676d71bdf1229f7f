"""How much input the readers take. Each limit is far above real use, and far below what exhausts memory."""

from typing import Final

from cpuwarden.core.errors import InputError

MAX_FILE_BYTES: Final = 64 * 2**20
MAX_FLAG_FILE_BYTES: Final = 2**18
MAX_MACHINE_TEXT_BYTES: Final = 8 * 2**20
"""Saved lscpu or cAdvisor output."""
MAX_NESTING: Final = 100
MAX_VALUES: Final = 2_000_000
"""Per file, with every YAML alias counted at its expanded size."""
MAX_FOLDER_FILES: Final = 10_000
MAX_REPLICAS: Final = 10_000
MAX_CONTAINERS: Final = 1_000
"""In one pod."""
MAX_PLANNED_CONTAINERS: Final = 100_000
"""In all the pods of one plan."""
MAX_NUMBER_LENGTH: Final = 64
MAX_EXPONENT: Final = 100


def too_deep() -> InputError:
    return InputError(f"values are nested more than {MAX_NESTING} deep", remedy="flatten the document")


def too_many_values() -> InputError:
    problem = f"holds more than {MAX_VALUES:,} values, counting aliases at their full size"
    return InputError(problem, remedy="split the file, or use fewer aliases")
