/* The value of a number or a choice that was left to the program. */
#pragma once

enum { AUTO = -1 };
