"""Arrays as a simulated cohort."""

import numpy as np
import pandas as pd

import adlit


def cohort_from(y, blocks):
    """AD for 1 and CN for 0, with one modality for each array."""
    ids = [f"simulated-{i:05}" for i in range(len(y))]
    subjects = pd.DataFrame({"subject": ids, "visit": "", "diagnosis": np.where(y, "AD", "CN")})
    index = pd.MultiIndex.from_frame(subjects[["subject", "visit"]])
    features = {name: pd.DataFrame(values, index).add_prefix(f"{name}_") for name, values in blocks.items()}
    return adlit.Cohort(subjects, features, simulated=True)
