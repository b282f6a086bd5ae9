"""What each release stored still opens and resumes. Mend the code, and never the stored files."""

import pytest

from tests.compatibility.folds import check_stored_folds_open_and_resume


@pytest.mark.parametrize("version", [2, 3])
def test_a_cross_validation_on_a_frozen_base_opens_and_resumes(backend, tmp_path, version):
    check_stored_folds_open_and_resume("torch", version, backend, tmp_path)
