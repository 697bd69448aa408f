"""The functions on arrays. Each module lists its public ones, and `nuvec` exports them all."""

from nuvec.ops.binning import *
from nuvec.ops.closeness import *
from nuvec.ops.complex_parts import *
from nuvec.ops.contraction import *
from nuvec.ops.convolution import *
from nuvec.ops.creation import *
from nuvec.ops.cumulative import *
from nuvec.ops.dtypes import *
from nuvec.ops.elementwise import *
from nuvec.ops.extending import *
from nuvec.ops.hadamard import *
from nuvec.ops.indexing import *
from nuvec.ops.joining import *
from nuvec.ops.matrices import *
from nuvec.ops.padding import *
from nuvec.ops.partial_products import *
from nuvec.ops.pooling import *
from nuvec.ops.products import *
from nuvec.ops.quantiles import *
from nuvec.ops.ranges import *
from nuvec.ops.reductions import *
from nuvec.ops.rounding import *
from nuvec.ops.sets import *
from nuvec.ops.shapes import *
from nuvec.ops.sorting import *
from nuvec.ops.transcendental import *
