// Uses the C ABI as a C program would, on the daemon of $GPUMEMD_DIR and the
// device named by its argument. test_c_abi.py checks what it prints.

#include <stdio.h>

#include "gpumemd/gpumemd.h"

#define MUST(call)                                              \
  do {                                                          \
    if ((call) != 0) {                                          \
      fprintf(stderr, "%s: %s\n", #call, gpumemd_last_error()); \
      return 1;                                                 \
    }                                                           \
  } while (0)

static int UseAllocator(gpumemd_pool* pool) {
  void* first = NULL;
  void* second = NULL;
  gpumemd_allocator_stats stats;
  MUST(gpumemd_pool_allocate(pool, 4096, NULL, &first));
  MUST(gpumemd_pool_record_stream(pool, first, NULL));
  MUST(gpumemd_pool_free(pool, first));
  MUST(gpumemd_pool_allocate(pool, 4096, NULL, &second));
  MUST(gpumemd_pool_stats(pool, &stats));
  printf("reused %d, allocated %d\n", first == second,
         (int)stats.allocated_bytes);
  MUST(gpumemd_pool_free(pool, second));
  printf("second free: code %d\n", gpumemd_pool_free(pool, second));
  MUST(gpumemd_pool_trim(pool));
  MUST(gpumemd_pool_stats(pool, &stats));
  printf("reserved %d\n", (int)stats.reserved_bytes);
  printf("no bytes: code %d\n", gpumemd_pool_allocate(pool, 0, NULL, &first));
  return 0;
}

static int Train(gpumemd_client* client, gpumemd_pool* pool,
                 const char* device) {
  const int64_t shape[] = {8};
  gpumemd_tensor_spec weight = {.name = "w", .rank = 1, .shape = shape};
  MUST(gpumemd_dtype_parse("float32", &weight.dtype));
  gpumemd_tensor* gradient = NULL;
  gpumemd_tensor_info info;
  MUST(gpumemd_pool_get_or_create_tensors(pool, &weight, 1, &gradient));
  MUST(gpumemd_tensor_describe(gradient, &info));

  const gpumemd_communicator_options alone = {.size = 1};
  gpumemd_communicator* group = NULL;
  MUST(gpumemd_communicator_create(device, &alone, &group));
  gpumemd_registration* registration = NULL;
  MUST(gpumemd_registration_create(pool, group, 0, NULL, &registration));

  const gpumemd_trained trained = {.weight = 0};
  const int32_t rule = GPUMEMD_RULE_ADAM;
  const gpumemd_run_spec spec = {.weights = &weight,
                                 .weight_count = 1,
                                 .trained = &trained,
                                 .trained_count = 1,
                                 .rules = &rule,
                                 .optimizer_count = 1};
  gpumemd_run* run = NULL;
  gpumemd_run_info found;
  MUST(gpumemd_run_resume(client, "job", device, &spec, NULL, &run));
  MUST(gpumemd_run_describe(run, &found));
  printf("step %d, state \"%.*s\"\n", (int)found.step, (int)found.state_bytes,
         found.state);
  if (!found.resumed) MUST(gpumemd_run_begin(run, NULL, 0, NULL));

  gpumemd_optimizer* adam = NULL;
  const gpumemd_group_options options = {0.1, 0.9, 0.999, 1e-8};
  const void* gradients[] = {info.data};
  const gpumemd_step_input input = {&options, 1, gradients, 1};
  MUST(gpumemd_run_optimizer(run, 0, &adam));
  MUST(
      gpumemd_communicator_all_reduce(group, info.data, 8, weight.dtype, NULL));
  MUST(gpumemd_optimizer_step(adam, &input, NULL));
  MUST(gpumemd_run_commit(run, "hello", 5, NULL));
  MUST(gpumemd_communicator_synchronize(group, NULL));
  MUST(gpumemd_run_close(run, NULL));

  gpumemd_optimizer_release(adam);
  gpumemd_run_release(run);
  gpumemd_registration_release(registration);
  gpumemd_communicator_release(group);
  gpumemd_tensors_release(&gradient, 1);
  return 0;
}

// A job with a table of its own tensors, in host memory whatever the device.
// Each process adds one to the weight and commits. The second then writes to it
// again, so the third must take a host copy.
static int Count(gpumemd_client* client) {
  const int64_t shape[] = {3};
  int32_t visits = 0;  // Stays in this program's memory, and commits copy it.
  gpumemd_state_tensor tensors[] = {
      {.spec = {.name = "weights/w", .rank = 1, .shape = shape}},
      {.spec = {.name = "buffers/visits"},
       .role = GPUMEMD_STATE_BUFFER,
       .data = &visits}};
  MUST(gpumemd_dtype_parse("float32", &tensors[0].spec.dtype));
  MUST(gpumemd_dtype_parse("int32", &tensors[1].spec.dtype));
  const gpumemd_state_table table = {.tensors = tensors, .tensor_count = 2};

  gpumemd_run* run = NULL;
  gpumemd_tensor* weight = NULL;
  gpumemd_tensor_info info;
  gpumemd_run_info found;
  gpumemd_run_progress_info progress;
  MUST(gpumemd_run_resume_table(client, "count", "host", &table, NULL, NULL,
                                &run));
  MUST(gpumemd_run_describe(run, &found));
  MUST(gpumemd_run_progress(run, 0, &progress));
  MUST(gpumemd_run_tensors(run, NULL, 1, &weight));
  MUST(gpumemd_tensor_describe(weight, &info));
  float* values = info.data;
  if (!found.resumed) {
    for (int i = 0; i < 3; ++i) values[i] = (float)i;
    MUST(gpumemd_run_begin(run, NULL, 0, NULL));
  }
  printf("count: step %d, source %d, weight %g, visits %d\n", (int)found.step,
         progress.source, values[2], visits);

  MUST(gpumemd_run_before_update(run, NULL));
  values[2] += 1;
  visits += 10;
  MUST(gpumemd_run_commit(run, NULL, 0, NULL));
  if (found.step == 1) {
    MUST(gpumemd_run_protect(run));
    values[2] = -1;
  } else {
    MUST(gpumemd_run_close(run, NULL));
  }
  gpumemd_tensors_release(&weight, 1);
  gpumemd_run_release(run);
  return 0;
}

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const gpumemd_pool_options options = {.flags = GPUMEMD_POOL_ADOPT};
  gpumemd_client* client = NULL;
  gpumemd_pool* pool = NULL;
  MUST(gpumemd_connect(NULL, &client));
  const int code = gpumemd_pool_open(client, NULL, argv[1], NULL, &pool);
  printf("code %d: %s\n", code, gpumemd_last_error());
  MUST(gpumemd_pool_open(client, "scratch", argv[1], &options, &pool));
  if (UseAllocator(pool) != 0 || Train(client, pool, argv[1]) != 0) return 1;
  if (Count(client) != 0) return 1;
  gpumemd_pool_release(pool);
  gpumemd_client_release(client);
  return 0;
}
