#include <climits>

#include "check.h"
#include "core/fast_divisor.h"

using namespace flashinfer_lite;

void check_divisor(int divisor) {
  CASE(divisor);
  const FastDivisor fast(divisor);
  CHECK(fast.value() == divisor);
  // A multiplier's error grows with the dividend and shows first just below a multiple.
  const int last = INT_MAX / divisor * divisor;
  for (int dividend : {0, 1, divisor - 1, divisor, last - 1, last, INT_MAX, any_magnitude(31)}) {
    const auto [quotient, remainder] = fast.divide(dividend);
    CHECK(quotient == dividend / divisor && remainder == dividend % divisor);
  }
}

int main() {
  for (int divisor = 1; divisor < 1 << 18; ++divisor) check_divisor(divisor);
  for (int bit = 2; bit < 31; ++bit) {
    for (int step = -2; step <= 2; ++step) check_divisor((1 << bit) + step);
  }
  check_divisor(INT_MAX);
  for (int trial = 0; trial < 1000000; ++trial) check_divisor(any_magnitude(31));
  CHECK(FastDivisor().divide(INT_MAX).quotient == INT_MAX);
}
