/* Matrix products of `real`, on one thread. A tile of the result stays in registers while rows of `a` meet a
 * panel of `b`. Each element's terms are added in the same order however the result is cut into tiles. */

typedef real Register __attribute__((vector_size(VECTOR_BYTES)));
typedef real Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(real)), may_alias));
#define LANES ((int)(VECTOR_BYTES / sizeof(real)))

/* As many accumulators as leave registers for one row of a panel and one element of `a`. */
#define TILE_ROWS (VECTOR_BYTES == 64 ? 8 : 6)
#ifdef __aarch64__
#define TILE_VECTORS 4
#else
#define TILE_VECTORS 2
#endif
#define PANEL (TILE_VECTORS * LANES)

/* `height` is a constant, and at least `rows`: the surplus rows repeat the last one and are dropped. */
FUNCTION void multiply_tile(int height, int64_t rows, int64_t depth, Matrix a, const real *b, int64_t b_row,
                            real *c, int64_t c_row, int add) {
    Register sums[TILE_ROWS][TILE_VECTORS];
    const real *lines[TILE_ROWS];
    UNROLLED for (int i = 0; i < height; i++) {
        lines[i] = a.data + MIN(i, rows - 1) * a.row;
        __builtin_prefetch(c + i * c_row, 1);
        __builtin_prefetch(c + i * c_row + PANEL - 1, 1);
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) sums[i][j] = (Register){0};
    }
    /* The loop's own instructions would take slots from the arithmetic, above all on a shared core. */
#pragma GCC unroll 4
    for (int64_t at = 0; depth > 0; depth--, at += a.column, b += b_row)
        UNROLLED for (int i = 0; i < height; i++)
            UNROLLED for (int j = 0; j < TILE_VECTORS; j++)
                sums[i][j] += lines[i][at] * ((const Vector *)b)[j];
    UNROLLED for (int i = 0; i < height; i++) {
        if (i >= rows) break;
        Vector *target = (Vector *)(c + i * c_row);
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            if (add) sums[i][j] += target[j];
            target[j] = sums[i][j];
        }
    }
}

/* One tile's rows, across `panels` whole panels that lie `b.column` apart. */
OUTLINED void multiply_strip(int64_t rows, int64_t panels, int64_t depth, const Matrix *a, Matrix b, real *c,
                             int64_t c_row, int add) {
    const real *next = a->data + TILE_ROWS * a->row; /* The next strip is fetched a line at a time. */
    for (; panels > 0; panels--, b.data += b.column, c += PANEL, next += 64 / sizeof(real)) {
        UNROLLED for (int i = 0; i < TILE_ROWS; i++) __builtin_prefetch(next + i * a->row, 0, 2);
        if (rows > 4) multiply_tile(TILE_ROWS, rows, depth, *a, b.data, b.row, c, c_row, add);
        else if (rows > 2) multiply_tile(4, rows, depth, *a, b.data, b.row, c, c_row, add);
        else multiply_tile(2, rows, depth, *a, b.data, b.row, c, c_row, add);
    }
}

/* target[j][i] = source[i][j]. Compilers turn each square of 4 x 4 into shuffles. */
OUTLINED void transpose(int64_t rows, int64_t columns, const real *source, int64_t source_row, real *target,
                        int64_t target_row) {
    typedef real Four __attribute__((vector_size(4 * sizeof(real)), aligned(sizeof(real)), may_alias));
    for (int64_t j = 0; j + 4 <= columns; j += 4)
        for (int64_t i = 0; i + 4 <= rows; i += 4) {
            Four x[4];
            UNROLLED for (int row = 0; row < 4; row++)
                x[row] = *(const Four *)(source + (i + row) * source_row + j);
            UNROLLED for (int round = 0; round < 2; round++) {
                Four a = x[0], b = x[1], c = x[2], d = x[3];
                x[0] = (Four){a[0], c[0], a[1], c[1]}, x[1] = (Four){a[2], c[2], a[3], c[3]};
                x[2] = (Four){b[0], d[0], b[1], d[1]}, x[3] = (Four){b[2], d[2], b[3], d[3]};
            }
            UNROLLED for (int row = 0; row < 4; row++)
                *(Four *)(target + (j + row) * target_row + i) = x[row];
        }
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = i < (rows & -4) ? columns & -4 : 0; j < columns; j++)
            target[j * target_row + i] = source[i * source_row + j];
}

/* Copies `b` into panels, each contiguous, and pads the last with zeros. */
OUTLINED void pack_panels(int64_t depth, int64_t columns, Matrix b, real *restrict panels) {
    int64_t whole = columns / PANEL * PANEL;
    if (b.column == 1) {
        for (int64_t p0 = 0; p0 < depth; p0 += 8)
            for (int64_t j = 0; j < whole; j += PANEL)
                for (int64_t p = p0; p < MIN(p0 + 8, depth); p++) {
                    __builtin_prefetch(from(b, p + 8, j).data, 0, 2);
                    UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                        ((Vector *)(panels + j * depth + p * PANEL))[v] = ((Vector *)from(b, p, j).data)[v];
                }
    } else {
        for (int64_t j = 0; j < whole; j += PANEL)
            transpose(PANEL, depth, b.data + j * b.column, b.column, panels + j * depth, PANEL);
    }
    for (int64_t p = 0; p < depth && whole < columns; p++)
        for (int64_t j = 0; j < PANEL; j++)
            panels[whole * depth + p * PANEL + j] = whole + j < columns ? *from(b, p, whole + j).data : 0;
}

/* c = a @ b, or c += a @ b, where `b` is in panels that lie `b.column` apart. */
OUTLINED void multiply_panels(int64_t rows, int64_t columns, int64_t depth, Matrix a, Matrix b, Matrix c,
                              int add) {
    int64_t whole = columns / PANEL, rest = columns % PANEL;
    for (int64_t i = 0; i < rows; i += TILE_ROWS) {
        int64_t height = MIN(TILE_ROWS, rows - i);
        Matrix strip = from(a, i, 0);
        multiply_strip(height, whole, depth, &strip, b, c.data + i * c.row, c.row, add);
        if (!rest) continue;
        real edge[TILE_ROWS][PANEL];
        multiply_strip(height, 1, depth, &strip, from(b, 0, whole), edge[0], PANEL, 0);
        for (int64_t row = 0; row < height; row++) {
            real *target = from(c, i + row, whole * PANEL).data;
            for (int64_t j = 0; j < rest; j++) target[j] = add ? target[j] + edge[row][j] : edge[row][j];
        }
    }
}
