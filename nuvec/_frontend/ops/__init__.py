"""The functions on arrays. Each module lists its public ones, and `nuvec` exports them all."""

from nuvec._frontend.ops.contraction import *
from nuvec._frontend.ops.convolution import *
from nuvec._frontend.ops.creation import *
from nuvec._frontend.ops.cumulative import *
from nuvec._frontend.ops.elementwise import *
from nuvec._frontend.ops.extending import *
from nuvec._frontend.ops.indexing import *
from nuvec._frontend.ops.inspection import *
from nuvec._frontend.ops.joining import *
from nuvec._frontend.ops.logic import *
from nuvec._frontend.ops.matrices import *
from nuvec._frontend.ops.methods import *
from nuvec._frontend.ops.methods import register as _register
from nuvec._frontend.ops.nan_skipping import *
from nuvec._frontend.ops.products import *
from nuvec._frontend.ops.quantization import *
from nuvec._frontend.ops.ranges import *
from nuvec._frontend.ops.reductions import *
from nuvec._frontend.ops.searching import *
from nuvec._frontend.ops.sets import *
from nuvec._frontend.ops.shapes import *
from nuvec._frontend.ops.signals import *
from nuvec._frontend.ops.sliding import *
from nuvec._frontend.ops.sorting import *
from nuvec._frontend.ops.statistics import *
from nuvec._frontend.ops.transcendental import *

_register(globals())
