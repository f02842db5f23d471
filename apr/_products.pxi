# The kernels with which calibration runs a model: the product in integers, and attention.

cdef extern from "apr.h" nogil:
    ctypedef struct apr_view:
        const void *values
        size_t rows, columns, row_stride, column_stride

    ctypedef enum apr_precision:
        APR_COARSE

    ctypedef struct apr_float_product:
        apr_view a, b
        void *y
        size_t y_stride
        apr_precision precision
        bint accumulates, upper

    ctypedef struct apr_attention:
        const void *queries
        const void *keys
        const void *values
        void *results
        size_t sequences, length, heads, groups, key_size, value_size
        float scale

    bint apr_has_rounded_product()
    bint apr_multiply_rounded(const apr_float_product *product, size_t threads, apr_team *team)
    bint apr_can_attend(size_t length, size_t key_size, size_t value_size)
    void apr_attend(const apr_attention *attention, size_t threads, apr_team *team)
    void apr_attend_last(const apr_attention *attention, size_t capacity, size_t threads, apr_team *team)


cdef Bytes borrow_array(array, int axes, int flags, str dtype="float32"):
    cdef Bytes held = borrow(array, flags | PyBUF_FORMAT)
    if held.view.ndim != axes or <bytes>held.view.format != {"float32": b"f", "uint16": b"H"}[dtype] or not held.size:
        raise ValueError(f"the array must be {dtype}, with {axes} axes and some elements")
    return held


cdef tuple shape_of(Bytes held):
    return tuple([held.view.shape[axis] for axis in range(held.view.ndim)])


cdef apr_view view_of(Bytes held) except *:
    cdef Py_ssize_t *strides = held.view.strides
    if strides[0] < 0 or strides[1] < 0 or (strides[0] | strides[1]) % 4:
        raise ValueError("a matrix's strides must be whole elements, and not negative")
    return apr_view(held.start, held.view.shape[0], held.view.shape[1], strides[0] // 4, strides[1] // 4)


def has_rounded_product():
    return apr_has_rounded_product()


def multiply_rounded(a, b, y, unsigned precision, bint accumulates, bint upper, size_t threads, size_t team):
    """Compute y = a @ b.T in integers. apr_float_product in apr.h explains the flags."""
    cdef Bytes left = borrow_array(a, 2, PyBUF_STRIDES), right = borrow_array(b, 2, PyBUF_STRIDES)
    cdef Bytes results = borrow_array(y, 2, PyBUF_STRIDES | PyBUF_WRITABLE)
    cdef apr_view out = view_of(results)
    if precision > APR_COARSE or (out.columns > 1 and out.column_stride != 1) or (out.rows > 1 and out.row_stride < out.columns):
        raise ValueError("the precision must be from 0 to 2, and the result's rows contiguous and apart")
    cdef apr_float_product product = apr_float_product(
        view_of(left), view_of(right), results.start, out.row_stride, <apr_precision>precision, accumulates, upper
    )
    cdef bint done
    if product.a.columns != product.b.columns or shape_of(results) != (product.a.rows, product.b.rows):
        raise ValueError(f"{shape_of(left)} times {shape_of(right)}.T does not give {shape_of(results)}")
    if not apr_has_rounded_product():
        raise ValueError(f"the {backend()} backend has no rounded product")
    with nogil:
        done = apr_multiply_rounded(&product, threads, <apr_team *>team)
    if not done:
        raise MemoryError("there is no memory for a product's rounded matrices")


def can_attend(size_t length, size_t key_size, size_t value_size):
    return apr_can_attend(length, key_size, value_size)


def attend(queries, keys, values, results, float scale, size_t threads, size_t team):
    """Compute causal attention. apr_attention in apr.h has the arrays' axes."""
    cdef Bytes q = borrow_array(queries, 4, PyBUF_C_CONTIGUOUS), k = borrow_array(keys, 4, PyBUF_C_CONTIGUOUS)
    cdef Bytes v = borrow_array(values, 4, PyBUF_C_CONTIGUOUS)
    sequences, length, heads, key_size = shape_of(q)
    groups, value_size = shape_of(v)[1], shape_of(v)[3]
    expected = (sequences, groups, length, key_size), (sequences, groups, length, value_size)
    if heads % groups or (shape_of(k), shape_of(v)) != expected or not can_attend(length, key_size, value_size):
        raise ValueError(f"there is no kernel for the shapes {shape_of(q)}, {shape_of(k)} and {shape_of(v)}")
    cdef Bytes out = borrow_output(results, 4 * sequences * length * heads * value_size, q)
    cdef apr_attention attention = apr_attention(
        q.start, k.start, v.start, out.start, sequences, length, heads, groups, key_size, value_size, scale
    )
    with nogil:
        apr_attend(&attention, threads, <apr_team *>team)


def attend_last(queries, keys, values, results, size_t length, float scale, size_t threads, size_t team):
    """Attend from one new token of each sequence to the first `length` positions of the keys and values.

    Those hold the bits of bfloat16.
    """
    cdef Bytes q = borrow_array(queries, 3, PyBUF_C_CONTIGUOUS)
    cdef Bytes k = borrow_array(keys, 4, PyBUF_C_CONTIGUOUS, "uint16")
    cdef Bytes v = borrow_array(values, 4, PyBUF_C_CONTIGUOUS, "uint16")
    sequences, heads, size = shape_of(q)
    groups = shape_of(k)[1]
    cdef size_t capacity = shape_of(k)[2]
    fits = shape_of(k) == shape_of(v) == (sequences, groups, capacity, size) and 0 < length <= capacity
    if not fits or heads % groups or size % APR_WIDTH_STEP:
        raise ValueError(f"there is no kernel for {length} positions of {shape_of(q)}, {shape_of(k)} and {shape_of(v)}")
    cdef Bytes out = borrow_output(results, q.size, q)
    cdef apr_attention attention = apr_attention(
        q.start, k.start, v.start, out.start, sequences, length, heads, groups, size, size, scale
    )
    with nogil:
        apr_attend_last(&attention, capacity, threads, <apr_team *>team)
