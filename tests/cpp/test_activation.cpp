#include <bit>
#include <cmath>

#include "base/activation.h"
#include "check.h"

using namespace flashinfer_lite;

// The activation is x times `distribution`. Its tail is an exponential, so each rounding of the
// exponent counts as often as that is large.
template <Activation kWhich>
void check_activation(double (*distribution)(double)) {
  for (uint64_t word = 0; word < uint64_t{1} << 32; word += 1 << 11) {
    const float x = std::bit_cast<float>(uint32_t(word)), got = activate<kWhich>(x);
    const double share = distribution(x), truth = share == 0 ? 0 : x * share;
    const double relative = 0x1p-22 * (4 - (share > 0 ? std::log2(share) : 0));
    if (std::isnan(x) ? std::isnan(got) : got == truth) continue;
    if (std::abs(got - truth) <= relative * std::abs(truth) + 0x1p-119) continue;
    CASE(int(kWhich), word, x, got, truth);
    CHECK(!"the error is within its bound");
  }
}

int main() {
  check_activation<Activation::kSilu>([](double x) { return 1 / (1 + std::exp(-x)); });
  check_activation<Activation::kGelu>([](double x) { return std::erfc(-x / std::sqrt(2)) / 2; });
  check_activation<Activation::kGeluTanh>([](double x) {
    return 1 / (1 + std::exp(-std::sqrt(8 / M_PI) * (x + 0.044715 * x * x * x)));
  });
}
