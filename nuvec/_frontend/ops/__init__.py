"""The functions on arrays. Each module lists its public ones, and `nuvec` exports them all."""

from nuvec._frontend.ops.binning import *
from nuvec._frontend.ops.bit_views import *
from nuvec._frontend.ops.calculus import *
from nuvec._frontend.ops.comparisons import *
from nuvec._frontend.ops.complex_parts import *
from nuvec._frontend.ops.contraction import *
from nuvec._frontend.ops.convolution import *
from nuvec._frontend.ops.creation import *
from nuvec._frontend.ops.cumulative import *
from nuvec._frontend.ops.dtypes import *
from nuvec._frontend.ops.elementwise import *
from nuvec._frontend.ops.extending import *
from nuvec._frontend.ops.hadamard import *
from nuvec._frontend.ops.indexing import *
from nuvec._frontend.ops.joining import *
from nuvec._frontend.ops.log_space import *
from nuvec._frontend.ops.logic import *
from nuvec._frontend.ops.matrices import *
from nuvec._frontend.ops.methods import *
from nuvec._frontend.ops.methods import register as _register
from nuvec._frontend.ops.namespace import *
from nuvec._frontend.ops.nan_skipping import *
from nuvec._frontend.ops.padding import *
from nuvec._frontend.ops.partial_products import *
from nuvec._frontend.ops.pooling import *
from nuvec._frontend.ops.products import *
from nuvec._frontend.ops.quantiles import *
from nuvec._frontend.ops.ranges import *
from nuvec._frontend.ops.reductions import *
from nuvec._frontend.ops.rounding import *
from nuvec._frontend.ops.searching import *
from nuvec._frontend.ops.sets import *
from nuvec._frontend.ops.shapes import *
from nuvec._frontend.ops.signals import *
from nuvec._frontend.ops.sorting import *
from nuvec._frontend.ops.statistics import *
from nuvec._frontend.ops.transcendental import *
from nuvec._frontend.ops.windows import *

_register(globals())
