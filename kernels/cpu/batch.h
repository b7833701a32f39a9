/* Counting through the leading dimensions of several arrays at once. */

/* `axes` holds, for each of `rank` dimensions, its size and then its stride in each of `arrays` arrays. */
FUNCTION void batch_offsets(int64_t index, int64_t rank, const int64_t *axes, int arrays, int64_t *offsets) {
    for (int array = 0; array < arrays; array++) offsets[array] = 0;
    for (int64_t axis = rank - 1; axis >= 0; axis--) {
        const int64_t *entry = axes + axis * (1 + arrays), digit = index % entry[0];
        index /= entry[0];
        for (int array = 0; array < arrays; array++) offsets[array] += digit * entry[1 + array];
    }
}
