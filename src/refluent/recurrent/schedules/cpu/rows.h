// What the loop and a program's generated code share. `real` is the type that vectors are held in.

// Strides are in elements. A tensor with fewer than three axes has zeros for the leading ones.
typedef struct {
    void *data;
    i64 strides[3];
} Tensor;

// One stage's work on one row, whose vectors are in `scratch`.
typedef void RowWork(const Tensor *restrict tensors, real *restrict scratch, i64 step, i64 row);

// Within row work, where this step and row of tensor `n` start.
#define FEATURES(type, n) \
    ((type *)tensors[n].data + step * tensors[n].strides[0] + row * tensors[n].strides[1])
