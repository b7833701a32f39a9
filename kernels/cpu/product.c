/* A batch of matrix products. A task is one tile of one result, whose rows are contiguous. */

typedef struct {
    real *operands[2], *c;
    int64_t swapped, m, n, k, a_row, a_column, b_row, b_column, c_row, tile_rows, tile_columns;
    void *gemm;
    int64_t rank, axes[];
} Product;

#ifdef FACTOR /* CBLAS does the arithmetic. It takes real factors by value, and complex ones by address. */

enum { ROW_MAJOR = 101, PLAIN = 111, TRANSPOSED = 112 };
typedef __typeof__(FACTOR(1)) Factor;
typedef void Gemm(int order, int a_form, int b_form, int m, int n, int k, Factor alpha, real *a, int a_step,
                  real *b, int b_step, Factor beta, real *c, int c_step);

FUNCTION int form(Matrix x) { return x.column == 1 ? PLAIN : TRANSPOSED; }

/* The step between rows means nothing where there is one row, but CBLAS wants it at least a row long. */
FUNCTION int step(Matrix x, int64_t rows, int64_t columns) {
    return form(x) == PLAIN ? MAX(x.row, columns) : MAX(x.column, rows);
}

static void multiply(const Product *p, int64_t m, int64_t n, Matrix a, Matrix b, Matrix c, real *own) {
    ((Gemm *)p->gemm)(ROW_MAJOR, form(a), form(b), m, n, p->k, FACTOR(1), a.data, step(a, m, p->k), b.data,
                      step(b, p->k, n), FACTOR(0), c.data, step(c, m, n));
}

#else

#define BLOCK_ROWS (TILE_ROWS * BLOCK_STRIPS)

/* Multiplies rows of an `a` that is stored by columns, far apart. Each strip is first made contiguous. */
static void multiply_gathered(int64_t rows, int64_t columns, int64_t depth, Matrix a, Matrix panels, Matrix c,
                              int add, real *restrict strips) {
    const int64_t whole = rows / TILE_ROWS * TILE_ROWS;
    for (int64_t p = 0; p < depth; p++) {
        const real *column = from(a, 0, p).data;
        for (int64_t i = 0; i < rows; i += 64 / sizeof(real))
            __builtin_prefetch(column + 8 * a.column + i, 0, 2);
        for (int64_t i = 0; i < whole; i += TILE_ROWS)
            __builtin_memcpy(strips + i * depth + p * TILE_ROWS, column + i, TILE_ROWS * sizeof(real));
    }
    for (int64_t i = 0; i < rows; i += TILE_ROWS) {
        Matrix strip = i < whole ? (Matrix){strips + i * depth, 1, TILE_ROWS} : from(a, i, 0);
        multiply_panels(MIN(TILE_ROWS, rows - i), columns, depth, strip, panels, from(c, i, 0), add);
    }
}

/* A block of `b` stays in the second-level cache while all the rows of `a` pass it. Operands that fit the
 * nearest cache, or are read only once, are used where they lie. */
static void multiply(const Product *p, int64_t m, int64_t n, Matrix a, Matrix b, Matrix c, real *own) {
    const int64_t step = pieces(p->k, pieces(p->k, BLOCK_DEPTH)), near = NEAR_BYTES / sizeof(real) / step;
    for (int64_t at = 0; at < p->k; at += step) {
        const int64_t depth = MIN(step, p->k - at);
        Matrix panels = {from(b, at, 0).data, b.row, PANEL};
        if (b.column != 1 || n % PANEL || (b.row > near && m > TILE_ROWS)) {
            pack_panels(depth, n, from(b, at, 0), own);
            panels = (Matrix){own, PANEL, depth * PANEL};
        }
        if (a.column == 1 || a.column <= near) {
            multiply_panels(m, n, depth, from(a, 0, at), panels, c, at > 0);
            continue;
        }
        for (int64_t i = 0; i < m; i += BLOCK_ROWS)
            multiply_gathered(MIN(BLOCK_ROWS, m - i), n, depth, from(a, i, at), panels, from(c, i, 0), at > 0,
                              own + BLOCK_DEPTH * p->tile_columns);
    }
}

#endif

STAGE(0) {
    const Product *p = arguments;
    const int64_t down = pieces(p->m, p->tile_rows), across = pieces(p->n, p->tile_columns);
    for (int64_t task = first, tiles; task < last; task += tiles) {
        int64_t at[3], i = task % down * p->tile_rows, j = task / down % across * p->tile_columns;
        tiles = MIN(last - task, down - task % down); /* Tiles above one another share their copy of `b`. */
        batch_offsets(task / down / across, p->rank, p->axes, 3, at);
        Matrix a = {p->operands[p->swapped] + at[0], p->a_row, p->a_column};
        Matrix b = {p->operands[!p->swapped] + at[1], p->b_row, p->b_column}, c = {p->c + at[2], p->c_row, 1};
        multiply(p, MIN(tiles * p->tile_rows, p->m - i), MIN(p->tile_columns, p->n - j), from(a, i, 0),
                 from(b, 0, j), from(c, i, j), (real *)own);
    }
}
