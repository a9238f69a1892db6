// Bad arguments, failures and closing.

static void bad_arguments(void) {
  plait_team second = join();
  plait_buffer buffer, foreign;
  plait_group group;
  struct DLManagedTensor *tensor;
  void *data;
  MUST(plait_alloc(second, 64, &foreign, &data));
  MUST(plait_alloc(world, 64, &buffer, &data));
  MUST(plait_group_new(world, 1, &group));
  plait_tensor t = matrix(PLAIT_INT32, 2, 2);
  plait_place place = {buffer, 0};
  plait_stream stream = streams[0], bad_stream = (plait_stream)2;  // cudaStreamPerThread
  FILL(int32_t, t, i);
  int64_t allocated = describe(world).heap_allocated;

  EXPECT(CLOSED, "never made", plait_sync((plait_team){0}));
  EXPECT(CLOSED, "never made", plait_sync((plait_team){group.id}));
  EXPECT(INVALID, "info is NULL", plait_describe(world, NULL));
  EXPECT(INVALID, "islands is NULL", plait_islands(world, NULL));
  EXPECT(INVALID, "part is NULL", plait_split(world, 0, 0, NULL));
  EXPECT(INVALID, "plait_close", plait_team_close(world));
  EXPECT(INVALID, "stream", plait_barrier(world, bad_stream));
  EXPECT(INVALID, "data is NULL", plait_alloc(world, 64, &(plait_buffer){0}, NULL));
  EXPECT(INVALID, "allocate", plait_alloc(world, SIZE_MAX, &(plait_buffer){0}, &data));
  EXPECT(NO_MEMORY, "PLAIT_HEAP_LIMIT", plait_alloc(world, 1 << 30, &(plait_buffer){0}, &data));
  EXPECT(NO_MEMORY, "PLAIT_HEAP_LIMIT", plait_alloc_local(world, SIZE_MAX, &data));
  EXPECT(INVALID, "not from plait_alloc_local", plait_free_local(t.data));
  EXPECT(INVALID, "at NULL", plait_copy(world, NULL, false, t.data, driver, 4, stream));
  EXPECT(INVALID, "no memory has", plait_copy(world, t.data, driver, t.data, driver, SIZE_MAX, stream));
  EXPECT(INVALID, "9 dimensions", plait_dlpack(world, NULL, PLAIT_BYTES, 9, (int64_t[9]){0}, &tensor));
  EXPECT(INVALID, "type(99)", plait_dlpack(world, NULL, 99, 0, NULL, &tensor));
  EXPECT(INVALID, "shape is NULL", plait_dlpack(world, NULL, PLAIT_BYTES, 1, NULL, &tensor));
  EXPECT(INVALID, "the shape", plait_dlpack(world, NULL, PLAIT_BYTES, 2, (int64_t[]){1L << 40, 1L << 40}, &tensor));
  EXPECT(INVALID, "no place", plait_dlpack(world, NULL, PLAIT_BYTES, 0, NULL, NULL));
  CHECK(tensor == NULL);

  EXPECT(INVALID, "no rank 9", plait_put(world, 9, place, t.data, 4, stream));
  EXPECT(INVALID, "put", plait_put(world, 0, (plait_place){buffer, 62}, t.data, 4, stream));
  EXPECT(INVALID, "put", plait_put(world, 0, (plait_place){foreign, 0}, t.data, 4, stream));
  EXPECT(INVALID, "get", plait_get(world, 0, (plait_place){buffer, -8}, t.data, 4, stream));
  EXPECT(INVALID, "kind is 7", plait_atomic(world, 0, place, (plait_update){7}, NULL, stream));
  EXPECT(INVALID, "comparison is 6", plait_wait_until(world, 0, place, 6, 0, stream));
  EXPECT(INVALID, "-1 buffers", plait_kernel_handle(world, &buffer, -1, (uint64_t[128]){0}));
  EXPECT(INVALID, "buffers is NULL", plait_kernel_handle(world, NULL, 1, (uint64_t[128]){0}));

  EXPECT(INVALID, "group is NULL", plait_group_new(world, 0, NULL));
  EXPECT(INVALID, "all-reduce", plait_all_reduce(group, NULL, NULL, PLAIT_SUM, stream));
  CHECK(plait_last_error()->rank_count == 1 && plait_last_error()->ranks[0] == rank);
  EXPECT(INVALID, "reduction(0)", plait_all_reduce(group, &t, &t, 0, stream));
  EXPECT(INVALID, "all-reduce", plait_all_reduce(group, &t, &(plait_tensor){NULL, 2, 2, PLAIT_INT32}, PLAIT_SUM, stream));
  EXPECT(INVALID, "broadcast", plait_broadcast(group, &(plait_tensor){t.data, -2, -2, PLAIT_INT32}, 0, stream));
  EXPECT(INVALID, "broadcast", plait_broadcast(group, &(plait_tensor){t.data, (1L << 62) + 1, 4, PLAIT_INT32}, 0, stream));
  EXPECT(INVALID, "broadcast", plait_broadcast(group, &t, ranks, stream));
  EXPECT(INVALID, "form 3", plait_overlap_new(group, 64, 3, 0, &(plait_overlap){0}));
  EXPECT(INVALID, "counts is NULL", plait_count(world, &t, NULL, stream));
  EXPECT(INVALID, "spec is NULL", plait_exchange_new(world, NULL, &(plait_exchange){0}));
  EXPECT(INVALID, "Experts", plait_exchange_new(world, &(plait_spec){-1, 1, 1, .placement = uneven}, &(plait_exchange){0}));

  plait_exchange here = new_exchange(false), there;
  plait_route route;
  MUST(plait_exchange_new(second, &(plait_spec){4, 2, 8}, &there));
  MUST(plait_route_new(there, &t, false, stream, &route, NULL));
  EXPECT(INVALID, "another team's", plait_dispatch(here, route, &(plait_tokens){t}, &(plait_batch){0}, false, stream));
  MUST(plait_exchange_close(here));

  MUST(plait_refuse(world, "test", "all ranks refuse", stream));
  MUST(plait_all_reduce(group, &t, &t, PLAIT_SUM, stream));
  VERIFY(int32_t, t, ranks * i);
  CHECK(describe(world).heap_allocated == allocated);
  meet();
  MUST(plait_close(second, 60));
  EXPECT(CLOSED, "the team", plait_close(second, 60));
  EXPECT(CLOSED, "the buffer", plait_free(foreign));
  EXPECT(CLOSED, "the route", plait_route_release(route));
  meet();
}

static int give_up(void *context, const void *own, void *all, size_t size) { return 3; }

static void bad_joins(void) {
  plait_team team = {1};
  EXPECT(INVALID, "world is NULL", plait_join(NULL, NULL));
  EXPECT(INVALID, "abacus", plait_join(&(plait_config){.device = "abacus"}, &team));
  EXPECT(INVALID, "imeout", plait_join(&(plait_config){.timeout = NAN}, &team));
  EXPECT(INVALID, "a job of 0", plait_join(&(plait_config){give_up}, &team));
  EXPECT(INVALID, "no rank 2", plait_join(&(plait_config){give_up, .rank = 2, .ranks = 2}, &team));
  EXPECT(SYSTEM, "returned 3", plait_join(&(plait_config){give_up, .ranks = 4096}, &team));
  EXPECT(INVALID, "at most 4096", plait_join(&(plait_config){give_up, .ranks = 4097}, &team));
  CHECK(team.id == 0);
}

// On a GPU, only the second call has the failure.
static plait_status barrier(plait_team team) { return plait_barrier(team, streams[0]) ?: plait_sync(team); }

static void one_refuses(void) {
  if (rank == 0) {
    MUST(plait_refuse(world, "test", "it has no tensor", streams[0]));
    CHECK(describe(world).rank == 0);  // neither call has waited for the peer
  }
  meet();
  CHECK(barrier(world) != PLAIT_OK && strstr(plait_last_error()->message, "it has no tensor"));
}

// Rank 0's next call is what its peer waits for, and must not be taken for the one that it missed.
static void one_passes_null(void) {
  layer l = new_layer(new_exchange(false), 0, false);
  if (rank == 0) EXPECT(INVALID, "batch is NULL", plait_dispatch(l.exchange, l.route, &(plait_tokens){l.x}, NULL, false, streams[0]));
  CHECK((dispatch(&l, false, streams[0]) ?: plait_sync(world)) != PLAIT_OK && strstr(plait_last_error()->message, "batch is NULL"));
}

static void one_aborts(void) {
  plait_team part;
  MUST(plait_split(world, 0, 0, &part));
  meet();
  if (rank == 1) MUST(plait_abort(world, "the watchdog barked"));
  EXPECT(PEER_LOST, "the watchdog barked", barrier(part));
  CHECK(plait_last_error()->rank_count == 1 && plait_last_error()->ranks[0] == 1);
  EXPECT(PEER_LOST, "the watchdog barked", plait_team_close(part));
  EXPECT(CLOSED, "the team", plait_sync(part));
}

typedef struct {
  plait_team team;
  plait_stream stream;
} waiting;

// It needs its rank's stream: on the default one, which threads share, it would wait behind its peer.
static void *wait_in_barrier(void *argument) {
  const waiting *in = argument;
  streams[0] = in->stream;
  MUST(barrier(in->team));
  return NULL;
}

// Rank 1 comes to a barrier only once rank 0 has seen its own thread stuck there.
static void one_reports(void) {
  char text[8192], cut[8] = "########";
  size_t length;
  if (rank == 1) meet();
  pthread_t waiter = start(wait_in_barrier, &(waiting){world, streams[0]});
  if (rank == 0) {
    do MUST(plait_report(world, false, text, sizeof text, &length));
    while (!strstr(text, ": running") && !usleep(1000));
    CHECK(length == strlen(text) && strstr(text, "rank 0 of 2 on ") && strstr(text, "1 barrier: "));
    MUST(plait_report(world, true, cut, 7, &length));
    CHECK(!memcmp(cut, "{\"worl\0#", 8) && length > 100);
    MUST(plait_report(world, true, NULL, 0, NULL));
    EXPECT(INVALID, "text is NULL", plait_report(world, true, NULL, 1, NULL));
    meet();
  }
  pthread_join(waiter, NULL);
}

// Rank 1 closes, and rank 2 comes too late.
static void survivors_shrink(void) {
  plait_team old = world, none = {1};
  int64_t former[] = {-1, -1, -1, -1};
  plait_tensor t = {NULL, 1, 4, PLAIT_INT32};
  MUST(plait_alloc_local(old, bytes(t), &t.data));
  FILL(int32_t, t, rank);
  EXPECT(INVALID, "world is NULL", plait_shrink(old, 0, NULL, NULL));
  EXPECT(INVALID, "time limit", plait_shrink(old, NAN, &none, NULL));
  MUST(barrier(old));  // which neither has failed
  meet();
  if (rank == 1) MUST(plait_close(old, 0));
  meet();
  if (rank % 3 == 0) {
    MUST(plait_shrink(old, 2, &world, former));
    CHECK(describe(world).ranks == 2 && describe(world).rank == rank / 2 && former[0] == 0 && former[1] == 3 && former[2] == -1);
    MUST(plait_close(old, 0));
  }
  meet();
  if (rank == 1) EXPECT(CLOSED, "the team", plait_shrink(old, 0, &none, NULL));
  if (rank == 2) EXPECT(PEER_LOST, "rank 2 was left out", plait_shrink(old, 0, &none, NULL));
  CHECK(none.id == 0);
  if (rank % 3 == 0) {
    plait_group group;
    MUST(plait_group_new(world, 1, &group));
    MUST(plait_all_reduce(group, &t, &t, PLAIT_SUM, next_stream()));  // in the old world's heap
    VERIFY(int32_t, t, 3);
  }
  meet();
  MUST(plait_free_local(t.data));
}

// On a GPU, a call that is queued may not know yet.
static void want_partial(plait_status status) {
  if (driver) CHECK(status == PLAIT_OK || status == PLAIT_PARTIAL), status = plait_sync(world);
  EXPECT(PARTIAL, "masked rank 2", status);
}

// Rank 2 aborts, and the others go on without it.
static void survivors_mask(void) {
  plait_spec spec = {local_experts * ranks, top_k, hidden, tokens, .sms = 1, .layout = PLAIT_BY_EXPERT, .results = PLAIT_FLOAT32, .fixed = true, .maskable = true};
  plait_exchange exchange;
  plait_tensor flags = matrix(PLAIT_INT32, 1, ranks);
  bool masked[3];
  MUST(plait_exchange_new(world, &spec, &exchange));
  MUST(plait_mask(exchange, (rank + 1) % ranks));
  MUST(plait_unmask(exchange, (rank + 1) % ranks));
  layer l = new_layer(exchange, 1, true);
  MUST(dispatch(&l, false, next_stream()));
  MUST(combine(&l, false, next_stream()));
  verify_sums(&l);
  meet();
  if (rank == 2) return MUST(plait_abort(world, "on purpose"));
  for (int split = 0; split < 2; split++) {
    l = new_layer(exchange, 2 + split, false);
    if (split) MUST(dispatch(&l, true, next_stream()));
    want_partial(split ? plait_receive(l.route, next_stream()) : dispatch(&l, false, next_stream()));
    want_partial(combine(&l, false, next_stream()));
    VERIFY(float, l.y, ((choice(l.seed, rank, row, 0) < 4) + 2 * (choice(l.seed, rank, row, 1) < 4)) * value(l.seed, rank, row, col));
  }
  MUST(plait_copy_mask(exchange, &flags, next_stream()));
  VERIFY(int32_t, flags, col == 2);
  MUST(plait_masked(exchange, masked));
  CHECK(!masked[0] && !masked[1] && masked[2]);
  EXPECT(INVALID, "gone without rank 2", plait_unmask(exchange, 2));
}

static void ranks_differ(void) { EXPECT(MISMATCH, "", plait_alloc(world, 64 + rank, &(plait_buffer){0}, &(void *){0})); }

static plait_status with_gemm(plait_gemm_fn *gemm) {
  plait_group group;
  plait_overlap overlap;
  plait_tensor shard = matrix(PLAIT_FLOAT32, 1, 8);
  MUST(plait_group_new(world, 1, &group));
  MUST(plait_overlap_new(group, 64, PLAIT_RING, 0, &overlap));
  return plait_gemm_reduce_scatter(overlap, &shard, uneven, gemm, NULL, streams[0]);
}

static int fail_gemm(void *context, const plait_tensor *chunk, int64_t row) { return 42; }

static void gemm_fails(void) {
  CHECK(with_gemm(fail_gemm) != PLAIT_OK && strstr(plait_last_error()->message, "returned 42"));
  CHECK(barrier(world) != PLAIT_OK);
}

// On the host, the function then still writes its chunk.
static int close_in_gemm(void *context, const plait_tensor *chunk, int64_t row) {
  MUST(plait_close(world, 60));
  if (!driver) memset(chunk->data, 0, bytes(*chunk));
  return 0;
}

static void gemm_closes(void) { EXPECT(CLOSED, "closed", with_gemm(close_in_gemm)); }

static atomic_int closings;

static void *close_soon(void *team) {
  usleep(10000);
  plait_status status = plait_close(*(plait_team *)team, 0.02);
  CHECK(status == PLAIT_OK || status == PLAIT_CLOSED);
  closings += status == PLAIT_OK;
  return NULL;
}

// Two threads close a world that has memory out, while a third waits in it for a peer that never comes.
static void others_close(void) {
  if (rank == 1) return;
  void *data;
  MUST(plait_alloc_local(world, 64, &data));
  pthread_t first = start(close_soon, &world), second = start(close_soon, &world);
  EXPECT(CLOSED, "closed", barrier(world));
  pthread_join(first, NULL);
  pthread_join(second, NULL);
  CHECK(closings == 1);
  MUST(plait_free_local(data));
}

static void memory_outlives_world(void) {
  struct DLManagedTensor *tensor;
  plait_tensor t = {NULL, 1, 4, PLAIT_INT32};
  MUST(plait_alloc_local(world, bytes(t), &t.data));
  MUST(plait_dlpack(world, t.data, t.type, 1, &t.cols, &tensor));
  plait_pool_choose(world);
  void *pooled = plait_pool_alloc(64, gpu, NULL);
  FILL(int32_t, t, 7);
  MUST(plait_barrier(world, NULL));
  MUST(plait_barrier(world, driver ? (plait_stream)1 : NULL));  // cudaStreamLegacy
  MUST(plait_close(world, 60));
  EXPECT(CLOSED, "the team", plait_alloc_local(world, 64, &(void *){0}));

  int32_t got[4];
  if (driver)
    CUDA(cuMemcpyAsync, got, t.data, sizeof got, streams[0]);
  else
    memcpy(got, t.data, sizeof got);
  drain(streams[0]);
  CHECK(got[0] == 7 && got[3] == 7);
  MUST(plait_free_local(t.data));
  tensor->deleter(tensor);
  CHECK(pooled && (driver || heap_mappings() > 0));
  plait_pool_free(pooled, 64, gpu, streams[0]);
  CHECK(driver || heap_mappings() == 0);
}
