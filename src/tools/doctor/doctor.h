#pragma once

namespace tandem {

// Examines this machine and prints the findings. Returns false if any of them is a failure.
bool run_doctor(bool json);

}  // namespace tandem
