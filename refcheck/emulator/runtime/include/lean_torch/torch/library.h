// Only a source that registers operators needs the dispatcher.
#pragma once
#ifdef REFCHECK_WITH_LIBRARY
#include_next <torch/library.h>
#endif
