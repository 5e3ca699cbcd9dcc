// As count.cc, through the C ABI.

#include <stdio.h>

#include "gpumemd/gpumemd.h"

int main(void) {
  const gpumemd_pool_options options = {.flags = GPUMEMD_POOL_DURABLE};
  const int64_t shape[] = {1};
  gpumemd_tensor_spec spec = {.name = "count", .rank = 1, .shape = shape};
  gpumemd_client* client = NULL;
  gpumemd_pool* pool = NULL;
  gpumemd_tensor* count = NULL;
  gpumemd_tensor_info info;
  if (gpumemd_dtype_parse("int64", &spec.dtype) ||
      gpumemd_connect(NULL, &client) ||
      gpumemd_pool_open(client, "runs", "host", &options, &pool) ||
      gpumemd_pool_get_or_create_tensors(pool, &spec, 1, &count) ||
      gpumemd_tensor_describe(count, &info)) {
    fprintf(stderr, "%s\n", gpumemd_last_error());
    return 1;
  }
  printf("%d\n", (int)++*(int64_t*)info.data);
  gpumemd_tensors_release(&count, 1);
  gpumemd_pool_release(pool);
  gpumemd_client_release(client);
  return 0;
}
