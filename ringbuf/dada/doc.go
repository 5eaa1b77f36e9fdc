// Package dada reads and writes PSRDADA's ASCII headers and .dada files, and
// moves observations between them and a ring.
//
// An observation is one [Header] and one transfer of data. [Writer] and
// [Reader] keep the two rings of a [ringbuf.Ring] in step; [LoadFiles] and
// [StartDiskWriter] do the work of dada_diskdb and dada_dbdisk.
package dada
