// Teams, memory, one-sided calls and collectives, when all goes well.

static void teams(void) {
  plait_info info = describe(world);
  CHECK(info.rank == rank && info.ranks == ranks && info.gpu == (driver ? gpu : -1));
  CHECK(info.default_sms >= 1 && info.default_sms <= info.most_sms);
  int64_t island[most_ranks];
  MUST(plait_islands(world, island));
  for (int r = 0; r < ranks; r++) CHECK(island[r] == r * islands / ranks);

  plait_team part;
  plait_group group;
  MUST(plait_split(world, rank == 0 ? -1 : 7, -rank, &part));
  CHECK((part.id == 0) == (rank == 0));
  if (part.id) {
    CHECK(describe(part).rank == ranks - 1 - rank && describe(part).ranks == ranks - 1);
    MUST(plait_islands(part, island));
    CHECK(island[0] == 0);
    MUST(plait_group_new(part, 0, &group));
    MUST(plait_barrier(part, next_stream()));
    MUST(plait_sync(part));
    MUST(plait_team_close(part));
    EXPECT(CLOSED, "the team", plait_sync(part));
    EXPECT(CLOSED, "the group", plait_group_close(group));
  }
  meet();
  MUST(plait_barrier(world, next_stream()));
}

static void local_memory(void) {
  enum { size = 32 << 20 };
  MUST(plait_sync(world));
  meet();
  plait_info before = describe(world);
  void *data;
  MUST(plait_alloc_local(world, size, &data));
  CHECK(describe(world).heap_allocated == before.heap_allocated + size);
  plait_tensor t = {data, 2, 3, PLAIT_INT32};
  FILL(int32_t, t, i + 1);

  struct DLManagedTensor *view, *owner;
  MUST(plait_dlpack(world, data, PLAIT_INT32, 2, (int64_t[]){2, 3}, &view));
  CHECK(view->data == data && view->code == 0 && view->bits == 32 && view->lanes == 1 && view->byte_offset == 0);
  CHECK(view->device_type == (driver ? 2 : 1) && view->device_id == gpu);
  CHECK(view->dimensions == 2 && view->shape[0] == 2 && view->shape[1] == 3 && view->strides[0] == 3 && view->strides[1] == 1);
  view->deleter(view);
  VERIFY(int32_t, t, i + 1);

  MUST(plait_dlpack(world, NULL, PLAIT_BF16, 3, (int64_t[]){4, 8, 16}, &owner));
  CHECK(owner->code == 4 && owner->bits == 16 && describe(world).heap_allocated == before.heap_allocated + size + 1024);
  EXPECT(INVALID, "not from plait_alloc_local", plait_free_local(owner->data));
  owner->deleter(owner);

  int64_t held = describe(world).heap_held;
  MUST(plait_free_local(data));
  EXPECT(INVALID, "free already", plait_free_local(data));
  MUST(plait_free_local(NULL));
  MUST(plait_trim(world));
  CHECK(describe(world).heap_held < held);

  CHECK(plait_pool_alloc(256, gpu, streams[0]) == NULL);
  plait_pool_choose(world);
  CHECK(!driver || plait_pool_alloc(256, gpu + 1, streams[0]) == NULL);
  CHECK((data = plait_pool_alloc(256, gpu, streams[0])) && describe(world).heap_allocated == before.heap_allocated + 256);
  t = matrix(PLAIT_INT32, 2, 3);
  FILL(int32_t, t, i + 5);
  MUST(plait_copy(world, data, driver, t.data, driver, bytes(t), streams[0]));
  t = matrix(PLAIT_INT32, 2, 3);
  MUST(plait_copy(world, t.data, driver, data, driver, bytes(t), streams[0]));
  plait_pool_free(data, 256, gpu, streams[0]);
  CHECK(!driver || DRIVER(cuStreamQuery, streams[0]) == 0);
  VERIFY(int32_t, t, i + 5);
  CHECK(describe(world).heap_allocated == before.heap_allocated);
  meet();
}

static void one_sided(void) {
  const int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
  plait_buffer buffer;
  void *data;
  MUST(plait_alloc(world, 256, &buffer, &data));
  plait_tensor own = {data, 2, 8, PLAIT_INT32}, sent = matrix(PLAIT_INT32, 1, 8), fetched = matrix(PLAIT_INT32, 1, 8);
  plait_place first = {buffer, 0}, second = {buffer, 32}, flag = {buffer, 64}, word = {buffer, 72};
  VERIFY(int32_t, own, 0);
  FILL(int32_t, sent, 10 * rank + col);
  MUST(plait_barrier(world, next_stream()));

  MUST(plait_put(world, next, first, sent.data, 16, next_stream()));
  MUST(plait_start_put(world, next, (plait_place){buffer, 16}, (char *)sent.data + 16, 16, next_stream()));
  MUST(plait_put(world, next, first, (void *)1, 0, next_stream()));  // as Rust has an empty slice
  MUST(plait_fence(world, next_stream()));
  MUST(plait_put_signal(world, next, second, sent.data, 32, flag, (plait_update){PLAIT_SET, 5}, next_stream()));
  const uint64_t met_by_5[] = {[PLAIT_EQUAL] = 5, [PLAIT_NOT_EQUAL] = 6, [PLAIT_ABOVE] = 4, [PLAIT_AT_LEAST] = 3, [PLAIT_BELOW] = 6, [PLAIT_AT_MOST] = 7};
  for (plait_comparison c = PLAIT_EQUAL; c <= PLAIT_AT_MOST; c++)
    MUST(plait_wait_until(world, c % 2 ? PLAIT_ANY_RANK : previous, flag, c, met_by_5[c], next_stream()));
  VERIFY(int32_t, own, 10 * previous + col);
  MUST(plait_get(world, next, second, fetched.data, 32, next_stream()));
  VERIFY(int32_t, fetched, 10 * rank + col);

  const struct {
    plait_update update;
    uint64_t old;
  } steps[] = {{{PLAIT_ADD, -2}, 14}, {{PLAIT_AND, 6}, 12}, {{PLAIT_OR, 5}, 4}, {{PLAIT_XOR, 6}, 5},
               {{PLAIT_COMPARE_SWAP, 8, 4}, 3}, {{PLAIT_COMPARE_SWAP, 9, 3}, 3}, {{PLAIT_FETCH, 1}, 9}, {{PLAIT_FETCH}, 9}};
  uint64_t *old = take(sizeof steps);
  MUST(plait_atomic(world, next, word, (plait_update){PLAIT_SET, 14}, NULL, next_stream()));
  for (int i = 0; i < 8; i++) MUST(plait_atomic(world, next, word, steps[i].update, old + i, next_stream()));
  old = download(old, 8 * sizeof *old);
  for (int i = 0; i < 8; i++) CHECK(old[i] == steps[i].old);

  uint64_t handle[129] = {[128] = 77};
  if (driver) {
    MUST(plait_kernel_handle(world, &buffer, 1, handle));
    CHECK(handle[0] != 0 && handle[128] == 77);
  } else {
    EXPECT(UNAVAILABLE, "no CUDA kernels", plait_kernel_handle(world, &buffer, 1, handle));
  }
  MUST(plait_free(buffer));
  EXPECT(CLOSED, "the buffer", plait_free(buffer));
  EXPECT(CLOSED, "the buffer", plait_get(world, next, first, fetched.data, 32, next_stream()));
}

// In uneven splits, rank r has r + 1 rows.
static const int64_t uneven[most_ranks] = {1, 2, 3, 4};
static int first_row(int r) { return r * (r + 1) / 2; }

static void collectives(void) {
  const int all = first_row(ranks), rank_sum = first_row(ranks - 1);
  plait_group group;
  MUST(plait_group_new(world, 1, &group));
  plait_tensor src = matrix(PLAIT_INT32, all, 4), dst = matrix(PLAIT_INT32, all, 4), shard = matrix(PLAIT_INT32, rank + 1, 4);
  FILL(int32_t, src, i + 2 * rank);
  const int added[] = {[PLAIT_MEAN] = ranks - 1, [PLAIT_MIN] = 0, [PLAIT_MAX] = 2 * (ranks - 1)};
  for (plait_reduction r = PLAIT_SUM; r <= PLAIT_MAX; r++) {
    MUST(plait_all_reduce(group, &dst, &src, r, next_stream()));
    VERIFY(int32_t, dst, r == PLAIT_SUM ? ranks * i + 2 * rank_sum : i + added[r]);
  }
  MUST(plait_reduce_scatter(group, &shard, &src, PLAIT_SUM, uneven, next_stream()));
  MUST(plait_all_gather(group, &dst, &shard, uneven, next_stream()));
  VERIFY(int32_t, shard, ranks * (4 * first_row(rank) + i) + 2 * rank_sum);
  VERIFY(int32_t, dst, ranks * i + 2 * rank_sum);

  plait_tensor arrived = matrix(PLAIT_INT32, ranks * (rank + 1), 4);
  MUST(plait_all_to_all(group, &arrived, &src, uneven, (int64_t[most_ranks]){rank + 1, rank + 1, rank + 1, rank + 1}, next_stream()));
  VERIFY(int32_t, arrived, 4 * (first_row(rank) + row % (rank + 1)) + col + 2 * (row / (rank + 1)));
  src.rows = dst.rows = ranks;
  MUST(plait_all_to_all(group, &dst, &src, NULL, NULL, next_stream()));
  VERIFY(int32_t, dst, 4 * rank + col + 2 * row);
  MUST(plait_broadcast(group, &src, 1, next_stream()));
  VERIFY(int32_t, src, i + 2);
  MUST(plait_group_close(group));
  EXPECT(CLOSED, "the group", plait_broadcast(group, &src, 1, next_stream()));
}

// A copy stands for the GEMM, and so also calls the team. The context is a number, which Go must not take for a pointer.
enum { gathering = 1, scattering };
static __thread plait_tensor whole;

static int copy_chunk(void *direction, const plait_tensor *chunk, int64_t row) {
  sigset_t blocked;
  CHECK(!pthread_sigmask(SIG_BLOCK, NULL, &blocked) && !sigismember(&blocked, SIGINT));
  CHECK(chunk->cols == whole.cols && chunk->type == whole.type);
  void *part = (float *)whole.data + row * whole.cols;
  bool gathers = (intptr_t)direction == gathering;
  return plait_copy(world, gathers ? part : chunk->data, driver, gathers ? chunk->data : part, driver, bytes(*chunk), next_stream());
}

static void overlaps(void) {
  plait_group group;
  plait_overlap overlap;
  MUST(plait_group_new(world, 0, &group));
  whole = matrix(PLAIT_FLOAT32, first_row(ranks), 8);
  plait_tensor shard = matrix(PLAIT_FLOAT32, rank + 1, 8);
  for (plait_form form = PLAIT_RING; form <= PLAIT_DIRECT; form++) {
    if (form > PLAIT_RING) MUST(plait_overlap_close(overlap));
    MUST(plait_overlap_new(group, 1024, form, form == PLAIT_PIPELINE ? 2 : 0, &overlap));
    FILL(float, shard, 8 * first_row(rank) + i + form);
    MUST(plait_all_gather_gemm(overlap, &shard, uneven, copy_chunk, (void *)gathering, next_stream()));
    MUST(plait_gemm_reduce_scatter(overlap, &shard, uneven, copy_chunk, (void *)scattering, next_stream()));
    VERIFY(float, whole, i + form);
    VERIFY(float, shard, ranks * (8 * first_row(rank) + i + form));
  }
  EXPECT(INVALID, "", plait_all_gather_gemm(overlap, &shard, uneven, NULL, NULL, next_stream()));
  EXPECT(INVALID, "", plait_all_gather_gemm(overlap, &shard, NULL, copy_chunk, (void *)gathering, next_stream()));
  MUST(plait_group_close(group));
  EXPECT(CLOSED, "the overlap", plait_overlap_close(overlap));
}
