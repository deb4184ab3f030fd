# The names that an estimator outside the package needs. See docs/add-an-estimator.md.

from .context import FitContext as FitContext
from .estimator import Classifier as Classifier
from .estimator import Estimator as Estimator
from .estimator import Regressor as Regressor
from .estimator import Transformer as Transformer
from .kernel_estimator import KernelEstimator as KernelEstimator
from .parameters import Capabilities as Capabilities
from .parameters import ClassWeight as ClassWeight
from .parameters import Count as Count
from .parameters import NonNegative as NonNegative
from .parameters import Positive as Positive
from .toolkit import Dataset as Dataset
from .toolkit import Examples as Examples
from .toolkit import Interval as Interval
from .toolkit import declare_parameters as declare_parameters
from .toolkit import solve_ridge as solve_ridge

__all__: list[str]
