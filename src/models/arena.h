#pragma once

#include "core/arena.h"

namespace halfbyte::models {
using halfbyte::Arena;
}
