// What host code uses of Python's stable ABI. Declaring it spares users the Python headers.
#pragma once

extern "C" {
struct PyObject;
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
int PyErr_CheckSignals();
void PyErr_Clear();
void PyErr_Fetch(PyObject**, PyObject**, PyObject**);
void PyErr_Restore(PyObject*, PyObject*, PyObject*);
PyObject* PyErr_Occurred();
void Py_DecRef(PyObject*);
PyObject* PyBool_FromLong(long);
char* PyBytes_AsString(PyObject*);
PyObject* PyBytes_FromStringAndSize(const char*, long);
PyObject* PyDict_GetItemWithError(PyObject*, PyObject*);
PyObject* PyObject_CallNoArgs(PyObject*);
int PyObject_IsTrue(PyObject*);
PyObject* PySequence_GetItem(PyObject*, long);
PyObject* PyTuple_GetItem(PyObject*, long);
PyObject* PyTuple_Pack(long, ...);
}

// A function that native.py can turn into a builtin.
#define BUILTIN(name) extern "C" PyObject* name(PyObject* first, PyObject* const* arguments, long)
