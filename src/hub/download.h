#pragma once

#include <vector>

#include "hub/cache.h"
#include "hub/client.h"

namespace tandem {

// Puts files into their snapshot, after checking that the disk has room for all of them. Shows progress, resumes
// what an earlier run left, and gives a file its name only once its size and hash are right.
void download(const HubClient& hub, const RepoCache& cache, const std::vector<RemoteFile>& files);

}  // namespace tandem
