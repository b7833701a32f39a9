/* Attention a block of QUERIES x KEYS at a time. Scores are held with a row for each key, so that the softmax
 * runs down columns, a vector of queries at once. Blocks that causality hides are never visited. */

enum { Q, K, V, START, OUT, LSE, DOUT, DQ, DK, DV };
#define ARRAYS (BACKWARD ? DV + 1 : LSE + 1)

typedef struct {
    real *arrays[ARRAYS];
    int64_t group, queries, keys, depth, value_depth, causal;
    double scale;
    int64_t head_strides[ARRAYS], row_strides[ARRAYS], rank, axes[];
} Attention;

#define EACH_QUERY SIMD for (int64_t i = 0; i < QUERIES; i++)

/* One head's part of each array. */
static void locate(const Attention *p, int64_t batch, int64_t head, Matrix *x) {
    int64_t at[ARRAYS];
    batch_offsets(batch, p->rank, p->axes, ARRAYS, at);
    for (int n = 0; n < ARRAYS; n++)
        x[n] = (Matrix){p->arrays[n] + at[n] + head * p->head_strides[n], p->row_strides[n], 1};
}

/* Takes `rows` rows of scratch memory, each wide enough for whole panels. */
FUNCTION Matrix take(real **own, int64_t rows, int64_t columns) {
    Matrix x = {*own, pieces(columns, QUERIES) * QUERIES, 1};
    *own += rows * x.row;
    return x;
}

FUNCTION Matrix in_panels(Matrix x) { return (Matrix){x.data, x.row, PANEL}; }

OUTLINED void clear(int64_t rows, Matrix x) { __builtin_memset(x.data, 0, rows * x.row * sizeof(real)); }

OUTLINED void copy(int64_t rows, int64_t columns, Matrix source, Matrix target, real factor) {
    for (int64_t row = 0; row < rows; row++) {
        const real *x = source.data + row * source.row;
        real *y = target.data + row * target.row;
        SIMD for (int64_t j = 0; j < columns; j++) y[j] = x[j] * factor;
    }
}

/* A block of queries as columns, with zeros for those past the end. */
static void as_columns(int64_t count, int64_t depth, Matrix source, Matrix target) {
    if (count < QUERIES) clear(depth, target);
    transpose(count, depth, source.data, source.row, target.data, QUERIES);
}

/* The last key that the query sees. */
FUNCTION int64_t horizon(const Attention *p, int64_t query) {
    return p->causal ? query + *(const int64_t *)p->arrays[START] : p->keys;
}

/* Scaled scores. The first query sees `seen` of these keys, and each later query one more. */
static void score(const Attention *p, int64_t count, int64_t seen, Matrix keys, Matrix queries,
                  Matrix scores) {
    multiply_panels(count, QUERIES, p->depth, keys, in_panels(queries), scores, 0);
    const real scale = p->scale;
    for (int64_t key = 0; key < count; key++) {
        real *row = scores.data + key * QUERIES;
        const int blind = MAX(0, MIN(key + 1 - seen, QUERIES));
        SIMD for (int i = 0; i < QUERIES; i++) row[i] = i < blind ? -INFINITY : row[i] * scale;
    }
}

/* Turns scores into exp(score - shift). A query that sees no key has an infinite shift, and no weights. */
OUTLINED void exponentiate(int64_t count, real *scores, const real *shifts) {
    real finite[QUERIES];
    EACH_QUERY finite[i] = shifts[i] == -INFINITY ? 0 : shifts[i];
    for (real *row = scores; row < scores + count * QUERIES; row += QUERIES)
        EACH_QUERY row[i] = EXP(row[i] - finite[i]);
}

#if !BACKWARD

FUNCTION void scale_columns(int64_t rows, Matrix x, const real *factors) {
    for (int64_t row = 0; row < rows; row++) EACH_QUERY x.data[row * QUERIES + i] *= factors[i];
}

/* The softmax is online: what has been summed shrinks whenever a query's highest score rises. */
static void attend(const Attention *p, const Matrix *x, int64_t top, real *own) {
    const int64_t count = MIN(QUERIES, p->queries - top), end = MIN(p->keys, horizon(p, top + count - 1) + 1);
    Matrix queries = take(&own, p->depth, QUERIES), weights = take(&own, KEYS, QUERIES);
    Matrix mixed = take(&own, p->value_depth, QUERIES);
    real highest[QUERIES], total[QUERIES], shrink[QUERIES];
    as_columns(count, p->depth, from(x[Q], top, 0), queries);
    clear(p->value_depth, mixed);
    EACH_QUERY highest[i] = -INFINITY, total[i] = 0;
    for (int64_t key = 0; key < end; key += KEYS) {
        const int64_t keys = MIN(KEYS, end - key);
        real *const stop = weights.data + keys * QUERIES, added[QUERIES] = {0};
        score(p, keys, horizon(p, top) + 1 - key, from(x[K], key, 0), queries, weights);
        EACH_QUERY shrink[i] = highest[i];
        for (real *row = weights.data; row < stop; row += QUERIES)
            EACH_QUERY highest[i] = MAX(row[i], highest[i]);
        exponentiate(keys, weights.data, highest);
        exponentiate(1, shrink, highest);
        for (real *row = weights.data; row < stop; row += QUERIES) EACH_QUERY added[i] += row[i];
        EACH_QUERY total[i] = total[i] * shrink[i] + added[i];
        if (key) scale_columns(p->value_depth, mixed, shrink);
        Matrix values = transposed(from(x[V], key, 0));
        multiply_panels(p->value_depth, QUERIES, keys, values, in_panels(weights), mixed, 1);
    }
    EACH_QUERY shrink[i] = total[i] == 0 ? 0 : 1 / total[i];
    scale_columns(p->value_depth, mixed, shrink);
    transpose(p->value_depth, count, mixed.data, QUERIES, from(x[OUT], top, 0).data, x[OUT].row);
    for (int64_t i = 0; i < count; i++) *from(x[LSE], top + i, 0).data = highest[i] + LOG(total[i]);
}

/* A task is a block of one head's queries. Heads' keys are read many times, so they are made contiguous. */
STAGE(0) {
    const Attention *p = arguments;
    const int64_t blocks = pieces(p->queries, QUERIES);
    real *spare = (real *)own;
    Matrix x[ARRAYS], keys = take(&spare, p->keys, p->depth), values = take(&spare, p->keys, p->value_depth);
    for (int64_t task = first; task < last; task++) {
        locate(p, task / blocks / p->group, task / blocks % p->group, x);
        if (task == first || task % (blocks * p->group) == 0) {
            copy(p->keys, p->depth, x[K], keys, 1);
            copy(p->keys, p->value_depth, x[V], values, 1);
        }
        x[K] = keys, x[V] = values;
        attend(p, x, task % blocks * QUERIES, spare);
    }
}

#else

/* Writes dq for a block of queries, and adds their part of dk and dv. */
static void differentiate(const Attention *p, const Matrix *x, int64_t top, real *own) {
    const int64_t count = MIN(QUERIES, p->queries - top), end = MIN(p->keys, horizon(p, top + count - 1) + 1);
    const int64_t depth = p->depth, value_depth = p->value_depth;
    Matrix q_columns = take(&own, depth, QUERIES), dout_columns = take(&own, value_depth, QUERIES);
    Matrix q = take(&own, QUERIES, depth), dout = take(&own, QUERIES, value_depth);
    Matrix weights = take(&own, KEYS, QUERIES), slopes = take(&own, KEYS, QUERIES);
    Matrix out_columns = take(&own, value_depth, QUERIES), dq = take(&own, QUERIES, depth);
    real lse[QUERIES] = {0}, mean[QUERIES] = {0};
    copy(count, depth, from(x[Q], top, 0), q, 1);
    copy(count, value_depth, from(x[DOUT], top, 0), dout, 1);
    as_columns(count, depth, q, q_columns);
    as_columns(count, value_depth, dout, dout_columns);
    as_columns(count, value_depth, from(x[OUT], top, 0), out_columns);
    clear(count, dq);
    for (int64_t i = 0; i < count; i++) lse[i] = *from(x[LSE], top + i, 0).data;
    for (int64_t at = 0; at < value_depth * QUERIES; at += QUERIES)
        EACH_QUERY mean[i] += out_columns.data[at + i] * dout_columns.data[at + i];
    for (int64_t key = 0; key < end; key += KEYS) {
        const int64_t keys = MIN(KEYS, end - key);
        score(p, keys, horizon(p, top) + 1 - key, from(x[K], key, 0), q_columns, weights);
        exponentiate(keys, weights.data, lse);
        multiply_panels(keys, QUERIES, value_depth, from(x[V], key, 0), in_panels(dout_columns), slopes, 0);
        for (int64_t at = 0; at < keys * QUERIES; at += QUERIES)
            EACH_QUERY slopes.data[at + i] = weights.data[at + i] * (slopes.data[at + i] - mean[i]);
        multiply_panels(keys, value_depth, count, weights, in_panels(dout), from(x[DV], key, 0), 1);
        multiply_panels(keys, depth, count, slopes, in_panels(q), from(x[DK], key, 0), 1);
        multiply_panels(count, depth, keys, transposed(slopes), in_panels(from(x[K], key, 0)), dq, 1);
    }
    copy(count, depth, dq, from(x[DQ], top, 0), p->scale);
}

/* A task is the heads that share keys, since they all add to the keys' gradients. */
STAGE(0) {
    const Attention *p = arguments;
    real *spare = (real *)own;
    Matrix keys = take(&spare, p->keys, p->depth), values = take(&spare, p->keys, p->value_depth);
    Matrix dk = take(&spare, p->keys, p->depth), dv = take(&spare, p->keys, p->value_depth);
    for (int64_t task = first; task < last; task++) {
        Matrix shared_heads[ARRAYS], x[ARRAYS];
        locate(p, task, 0, shared_heads);
        copy(p->keys, p->depth, shared_heads[K], keys, 1);
        copy(p->keys, p->value_depth, shared_heads[V], values, 1);
        clear(p->keys, dk);
        clear(p->keys, dv);
        for (int64_t head = 0; head < p->group; head++) {
            locate(p, task, head, x);
            x[K] = keys, x[V] = values, x[DK] = dk, x[DV] = dv;
            for (int64_t top = 0; top < p->queries; top += QUERIES) differentiate(p, x, top, spare);
        }
        copy(p->keys, p->depth, dk, shared_heads[DK], p->scale);
        copy(p->keys, p->value_depth, dv, shared_heads[DV], 1);
    }
}

#endif
