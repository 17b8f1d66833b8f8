// What the loop and a program's generated code share. `real` is the type that vectors are held in.

// Strides are in elements. A tensor with fewer than three axes has zeros for the leading ones.
typedef struct {
    void *data;
    i64 strides[3];
} Tensor;

// One stage's work on one row, whose vectors are in `scratch`.
typedef void RowWork(const Tensor *restrict tensors, real *restrict scratch, i64 step, i64 row);

#define FEATURES(type, tensor) \
    ((type *)tensors[tensor].data + step * tensors[tensor].strides[0] + row * tensors[tensor].strides[1])
