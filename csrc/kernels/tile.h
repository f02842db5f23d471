/* What the kernels of the matrix product share. A tile is a few outputs, which are rows of the weights, by a
 * few inputs, which are rows of x. A tile that reaches past the last row repeats that row, so an element of y
 * comes out the same wherever its tile starts. */

enum { TILE_INPUTS = 4, TILE_OUTPUTS = 4 };

#if LANES > 1
/* Lane i of the result is the sum of the lanes of v[i], for four vectors. */
INLINE vfloat sum_across(vfloat v[4]) {
    exchange(&v[0], &v[1], 1);
    exchange(&v[2], &v[3], 1);
    vfloat sum = v[0] + v[1], other = v[2] + v[3];
    UNROLL for (int level = 1; level < __builtin_ctz(LANES); level++) {
        exchange(&sum, &other, 1 << level);
        other = sum += other;
    }
    return sum;
}
#endif
