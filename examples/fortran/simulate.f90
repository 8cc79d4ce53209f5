! Calls the bundle that export_closure.py writes.
!
!   gfortran simulate.f90 -Lclosure.bundle -lclosure -Wl,-rpath,closure.bundle -o simulate
!   ./simulate closure.bundle/weights.safetensors
module closure
  use iso_c_binding
  implicit none

  ! closure.h's structs have one tensor each. Fortran lists the dimensions the other way round.
  type, bind(c) :: matrix
    type(c_ptr) :: data
    integer(c_int64_t) :: shape(2)
  end type

  interface
    integer(c_int) function closure_open(path, model) bind(c)
      import
      character(kind=c_char), intent(in) :: path(*)
      type(c_ptr), intent(out) :: model
    end function
    integer(c_int) function closure_run(model, inputs, outputs) bind(c)
      import
      type(c_ptr), value :: model
      type(matrix), intent(in) :: inputs
      type(matrix), intent(out) :: outputs
    end function
    subroutine closure_free_outputs(outputs) bind(c)
      import
      type(matrix), intent(inout) :: outputs
    end subroutine
    subroutine closure_close(model) bind(c)
      import
      type(c_ptr), value :: model
    end subroutine
    type(c_ptr) function closure_error() bind(c)
      import
    end function
    integer(c_size_t) function strlen(text) bind(c)
      import
      type(c_ptr), value :: text
    end function
  end interface

contains

  subroutine check(status)
    integer(c_int), intent(in) :: status
    character(kind=c_char), pointer :: message(:)
    if (status == 0) return
    call c_f_pointer(closure_error(), message, [strlen(closure_error())])
    print *, message
    stop 1
  end subroutine

end module

program simulate
  use closure
  implicit none
  integer, parameter :: cells = 4, steps = 3
  real(c_double), target :: state(3, cells)
  real(c_double), pointer :: flux(:, :)
  character(len=4096) :: weights
  type(c_ptr) :: model
  type(matrix) :: outputs
  integer :: i, step

  call get_command_argument(1, weights)
  call check(closure_open(trim(weights) // c_null_char, model))
  state = reshape([(i / 4.0_c_double, i = 1, 3 * cells)], [3, cells])
  do step = 1, steps
    call check(closure_run(model, matrix(c_loc(state), [cells, 3]), outputs))
    call c_f_pointer(outputs%data, flux, [outputs%shape(2), outputs%shape(1)])
    state = state + flux
    call closure_free_outputs(outputs)
  end do
  call closure_close(model)
  print '(3f18.14)', state
end program
