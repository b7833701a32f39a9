/* A batch of matrix products. A task is one tile of one result, whose rows are contiguous. */

typedef struct {
    real *operands[2], *c;
    int64_t swapped, m, n, k, a_row, a_column, b_row, b_column, c_row, tile_rows, tile_columns;
    void (*gemm)(int order, int a_form, int b_form, int m, int n, int k, FACTOR alpha, const real *a, int lda,
                 const real *b, int ldb, FACTOR beta, real *c, int ldc);
    int64_t rank, axes[];
} Product;

#ifdef ONE /* CBLAS does the arithmetic. */

enum { ROW_MAJOR = 101, PLAIN = 111, TRANSPOSED = 112 };

static void multiply(const Product *p, int64_t m, int64_t n, real *a, real *b, real *c, real *own) {
    int a_is_plain = p->a_column == 1, b_is_plain = p->b_column == 1;
    p->gemm(ROW_MAJOR, a_is_plain ? PLAIN : TRANSPOSED, b_is_plain ? PLAIN : TRANSPOSED, m, n, p->k, ONE, a,
            a_is_plain ? MAX(p->a_row, p->k) : MAX(p->a_column, m), b,
            b_is_plain ? MAX(p->b_row, n) : MAX(p->b_column, p->k), ZERO, c, MAX(p->c_row, n));
}

#else

/* A block of `b` stays in the second-level cache while all the rows of `a` pass it. */
static void multiply(const Product *p, int64_t m, int64_t n, real *a_data, real *b_data, real *c_data, real *own) {
    Matrix a = {a_data, p->a_row, p->a_column}, b = {b_data, p->b_row, p->b_column}, c = {c_data, p->c_row, 1};
    int64_t blocks = (p->k + BLOCK_DEPTH - 1) / BLOCK_DEPTH, step = (p->k + blocks - 1) / blocks;
    int b_may_stay = m <= TILE_ROWS || step * b.row * sizeof(real) <= NEAR_BYTES;
    int a_may_stay = a.column == 1 || step * a.column * sizeof(real) <= NEAR_BYTES;
    real *a_copy = own + BLOCK_DEPTH * BLOCK_COLUMNS;
    for (int64_t j = 0; j < n; j += BLOCK_COLUMNS)
        for (int64_t at = 0; at < p->k; at += step) {
            int64_t columns = MIN(BLOCK_COLUMNS, n - j), depth = MIN(step, p->k - at);
            Matrix panels = as_panels(depth, columns, from(b, at, j), b_may_stay, own);
            for (int64_t i = 0; i < m; i += BLOCK_ROWS) {
                int64_t rows = MIN(BLOCK_ROWS, m - i);
                Matrix strip = from(a, i, at);
                if (!a_may_stay) {
                    transpose(depth, rows, strip.data, a.column, a_copy, BLOCK_DEPTH + 16);
                    strip = (Matrix){a_copy, BLOCK_DEPTH + 16, 1};
                }
                multiply_panels(rows, columns, depth, strip, panels, from(c, i, j), at > 0);
            }
        }
}

#endif

STAGE(0) {
    const Product *p = arguments;
    real *a = p->operands[p->swapped], *b = p->operands[!p->swapped];
    int64_t down = (p->m + p->tile_rows - 1) / p->tile_rows, across = (p->n + p->tile_columns - 1) / p->tile_columns;
    for (int64_t task = first, tiles; task < last; task += tiles) {
        int64_t at[3], i = task % down * p->tile_rows, j = task / down % across * p->tile_columns;
        tiles = MIN(last - task, down - task % down); /* Tiles above one another share their copy of `b`. */
        batch_offsets(task / down / across, p->rank, p->axes, 3, at);
        multiply(p, MIN(tiles * p->tile_rows, p->m - i), MIN(p->tile_columns, p->n - j), a + at[0] + i * p->a_row,
                 b + at[1] + j * p->b_column, p->c + at[2] + i * p->c_row + j, (real *)own);
    }
}
